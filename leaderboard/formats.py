"""From folders of records to a leaderboard in any format."""

from collections.abc import Sequence
from pathlib import Path

from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.scoring.records import Record, read_records
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.comparison import published, published_beside, published_protocols
from patchbench.leaderboard.latex import render_latex
from patchbench.leaderboard.markdown import render_markdown
from patchbench.leaderboard.spreadsheet import render_csv
from patchbench.leaderboard.tables import board_section


def gather(folders: Sequence[Path], with_published: bool | None) -> list[Record]:
    """By default, the published rows join the boards that they belong on."""
    if with_published:
        return read_records(folders) + published()
    own = read_records(folders or [Path("results")])
    if with_published is False:
        return own
    beside = published_beside(own)
    placed = {record.protocol.id for record in beside} | {r.protocol.id for r in own if r.rescored}
    apart = (r.protocol for r in own if r.protocol.id not in placed and not r.reduced)
    for suite, number in sorted({(protocol.suite, protocol.number) for protocol in apart}):
        if number not in published_protocols(suite):
            continue
        notice(
            f"Some results on {suite} differ from the published ones in data or protocol. "
            "To set them among the published defenses, "
            f"run `patchbench verify --suite {suite} --protocol {number}` with the same options."
        )
    return own + beside


def render(records: Sequence[Record], format_: str) -> str:
    boards = build_boards(records)
    if format_ == "html":
        from patchbench.leaderboard.page import render_html  # It alone needs matplotlib.

        return render_html(boards)
    if format_ == "csv":
        return render_csv(boards)
    return (render_latex if format_ == "latex" else render_markdown)(map(board_section, boards))

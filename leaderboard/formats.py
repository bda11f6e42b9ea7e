"""From folders of records to a leaderboard in any format."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from patchbench.benchmark.core.errors import unknown_name
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.scoring.records import Record, read_records, record_files
from patchbench.leaderboard.boards import Board, Row, build_boards
from patchbench.leaderboard.comparison import published, published_beside, published_protocols
from patchbench.leaderboard.latex import render_latex
from patchbench.leaderboard.markdown import render_markdown
from patchbench.leaderboard.seeds import seeds_section
from patchbench.leaderboard.spreadsheet import render_csv, render_seeds_csv
from patchbench.leaderboard.tables import board_section, board_title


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


def own_boards_first(folders: Sequence[Path]) -> list[Board]:
    """With the published ones after them, for which no results of one's own are needed."""
    own = read_records(folders or [Path("results")] * bool(record_files(Path("results"))))
    ids = {record.protocol.id for record in own}
    return sorted(build_boards(own + published()), key=lambda board: board.protocol.id not in ids)


def chosen_boards(
    records: Sequence[Record], labels: Mapping[str, str] | None = None, only: Sequence[str] = ()
) -> list[Board]:
    """With `only`, the rows of those defenses, at the ranks that they have among all. A name with
    no options stands for all its settings."""

    def is_chosen(row: Row, name: str) -> bool:
        return row.is_called(name) or any(r.defense.startswith(f"{name}:") for r in row.records)

    boards = build_boards(records, labels)
    rows = [row for board in boards for row in board.rows]
    for names, matches in ((labels or (), Row.is_called), (only, is_chosen)):
        for name in names:
            if not any(matches(row, name) for row in rows):
                raise unknown_name("row", name, sorted({record.defense for record in records}))
    if only:
        boards = [
            replace(board, rows=[r for r in board.rows if any(is_chosen(r, name) for name in only)])
            for board in boards
        ]
    return [board for board in boards if board.rows]


def one_board(boards: Sequence[Board], wanted: str | None) -> Board:
    """The first, unless a part of another's title is `wanted`."""
    titles = [board_title(board) for board in boards]
    matching = [board for board in boards if (wanted or "") in board_title(board)]
    if not matching:
        raise unknown_name("board", str(wanted), titles)
    if len(matching) > 1:
        others = ", ".join(map(board_title, matching[1:]))
        notice(f"This is {board_title(matching[0])}. --board picks another: {others}.")
    return matching[0]


def render(records: Sequence[Record], format_: str) -> str:
    return render_boards(build_boards(records), format_)


def render_boards(boards: Sequence[Board], format_: str, seeds: bool = False) -> str:
    """With `seeds`, each table gives means and deviations over them."""
    if format_ == "html":
        from patchbench.leaderboard.page import render_html  # It alone needs matplotlib.

        return render_html(boards, seeds)
    if format_ == "csv":
        return (render_seeds_csv if seeds else render_csv)(boards)
    sections = map(seeds_section if seeds else board_section, boards)
    return (render_latex if format_ == "latex" else render_markdown)(sections)

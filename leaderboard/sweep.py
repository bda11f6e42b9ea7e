"""AP against the size of the patch. Each size is a protocol of its own, and is fitted afresh."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.boards import Board
from patchbench.leaderboard.markdown import render_markdown
from patchbench.leaderboard.tables import Section, Table, describe_protocol, labelled, number


def render_sweep(records: Sequence[Record]) -> str:
    series = sweep_series(records)
    scales = sorted({scale for by_scale in series.values() for scale in by_scale})
    rows = [
        [
            name,
            number(next(iter(by_scale.values())).clean_ap),
            *(number(by_scale[scale].ap if scale in by_scale else None) for scale in scales),
        ]
        for name, by_scale in series.items()
    ]
    described = describe_protocol(records[0].protocol, scale="as in the headings")
    table = Table(["Defense, attack", "clean", *(f"{scale:g}" for scale in scales)], rows)
    return render_markdown([Section("AP against patch size", [described, table])])


def sweep_series(records: Iterable[Record]) -> dict[str, dict[float, Record]]:
    series: dict[str, dict[float, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda r: (r.defense, r.attack, _scale(r))):
        if record.split == "I1":
            attack = labelled(Spec.parse(record.attack).heading, record.siting)
            series[f"{record.defense}, {attack}"][_scale(record)] = record
    return series


def labelled_series(boards: Iterable[Board]) -> dict[str, dict[float, Record]]:
    """From boards that differ only in the patch's size."""
    boards = list(boards)
    kinds = {describe_protocol(board.protocol, scale="any") for board in boards}
    if len(kinds) > 1:
        raise UserError(
            "These results differ in more than the patch's size. Name one sweep's folder."
        )
    rows = (row for board in boards for row in board.rows)
    return sweep_series(
        record.model_copy(update={"defense": row.name})
        for row in rows
        for record in row.attacks.values()
    )


def _scale(record: Record) -> float:
    return float(record.protocol.settings["threat"]["scale"])

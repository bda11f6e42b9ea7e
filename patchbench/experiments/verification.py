"""Score the published patches again, on the user's own copy of the data, with no fitting."""

from collections.abc import Sequence
from pathlib import Path

from patchbench.attacks import ATTACKS
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.scoring.flags import FITTED_ELSEWHERE, MEANINGS
from patchbench.benchmark.scoring.records import Record
from patchbench.experiments.running import Report, run_cells
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.comparison import ap, published, published_protocols
from patchbench.leaderboard.tables import Table, number


def newest_protocol(suite: str) -> int | None:
    """Among those that a suite's boards are published under."""
    return max(published_protocols(load_suite(suite).name), default=None)


def verify(job: Job, defenses: Sequence[Spec], out: Path) -> tuple[Report, Table]:
    """Each defense meets the patches of its row's standard attacks, and its strongest."""
    if job.suite.data.held_out:
        raise UserError("The published patches were fitted on the held-out images. Verify on I1.")
    boards = {(b.protocol.suite, b.protocol.number): b for b in build_boards(published())}
    if not (board := boards.get((job.suite.name, job.suite.protocol))):
        known = ", ".join(f"{suite} (protocol {number})" for suite, number in sorted(boards))
        raise UserError(
            f"Nothing is published for the suite {job.suite.name} under protocol "
            f"{job.suite.protocol}. Choose from: {known}."
        )
    wanted = {str(spec): spec for spec in defenses}
    originals: list[Record] = [
        record
        for row in board.rows
        for record in sorted(row.records, key=lambda r: (r.attack, r.seed))
        if record.defense in wanted
        and (record.attack in ATTACKS.groups["standard"] or record is row.strongest)
        and record.file
        and record.file.with_name("patch.png").exists()
    ]
    if not originals:
        raise UserError(f"No patch is published against {', '.join(wanted)} on {job.suite.name}.")
    report = run_cells(
        job, [Cell(wanted[r.defense], Spec(r.attack), r.file) for r in originals], out
    )
    rows = [
        [
            before.defense,
            before.attack,
            number(before.ap),
            number(now.ap),
            f"{ap(now) - ap(before):+.1f}",
        ]
        for before, result in zip(originals, report.results, strict=True)
        for now in result.records
    ]
    if any(FITTED_ELSEWHERE in record.flags for record in report.records):
        notice(f"{FITTED_ELSEWHERE}: {MEANINGS[FITTED_ELSEWHERE]} Those rows are not ranked.")
    return report, Table(["Defense", "Attack", "Published AP", "Your AP", "Difference"], rows, 2)

"""One grid, run under a series of protocols: patch sizes, or detectors."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import Overrides
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.scoring.records import Record
from patchbench.experiments.running import run_cells
from patchbench.leaderboard.matrix import detector_name, render_matrix
from patchbench.leaderboard.sweep import render_sweep, sweep_series
from patchbench.leaderboard.tables import short_name

_NONE, _NOISE = Spec("none"), Spec("noise")


def sweep(
    job: Job, cells: Sequence[Cell], scales: Sequence[float], out: Path
) -> tuple[str, list[str]]:
    """Write the table and the plot. Returns the table, and why any cell failed."""
    from patchbench.leaderboard.plots import draw_sweep

    reports = [
        run_cells(replace(job, suite=job.suite.changed({"threat": {"scale": scale}})), cells, out)
        for scale in sorted(set(scales))
    ]
    text = ""
    if records := [record for report in reports for record in report.records]:
        text = render_sweep(records)
        write_atomically(out / "sweep.md", text.encode())
        draw_sweep(sweep_series(records)).savefig(out / "sweep.png", dpi=130)
    return text, list(dict.fromkeys(problem for report in reports for problem in report.problems))


def transfer_matrix(job: Job, detectors: Sequence[str], attack: Spec, out: Path) -> str:
    """Write the table, and return it."""
    jobs = [
        replace(job, suite=job.suite.overridden(Overrides(detector=d)))
        for d in dict.fromkeys(detectors)
    ]
    if len({short_name(str(each.suite.detector)) for each in jobs}) < max(2, len(jobs)):
        raise UserError("Name at least two detectors, with networks of different names.")

    def run(each: Job, cells: list[Cell]) -> list[Record]:
        report = run_cells(each, cells, out)
        report.raise_problems()
        return [record for record in report.records if record.split == "I1"]

    controls, fitted = zip(
        *(run(each, [Cell(_NONE, _NOISE), Cell(_NONE, attack)]) for each in jobs), strict=True
    )
    records = [*controls, *fitted]
    for each, own in zip(jobs, fitted, strict=True):
        others = (record for record in fitted if record is not own)
        records += run(
            each, [Cell(_NONE, Spec(f"from {detector_name(r)}"), r.file) for r in others]
        )
    write_atomically(out / "matrix.md", (text := render_matrix(records)).encode())
    return text

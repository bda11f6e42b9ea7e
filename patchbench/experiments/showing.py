"""The figures that show what happened in a cell, on the test images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.run.pictures import draw_loss_curve, draw_lost, draw_sheet
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.records import Record
from patchbench.experiments.running import run_cells
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.plots import draw_curves, save_figure


def show_cells(job: Job, cells: Sequence[Cell], out: Path, suffix: str) -> Iterator[Path]:
    """Write each cell's figures beside its records."""
    report, bench = run_cells(replace(job, keep=False), cells, out), Workbench(job)
    for cell, result in zip(cells, report.results, strict=True):
        for name, figure in _figures(bench, cell, result.records) if result.folder else ():
            save_figure(figure, path := Path(result.folder or out, f"{name}.{suffix}"))
            yield path
    report.raise_problems()


def _figures(bench: Workbench, cell: Cell, records: list[Record]) -> Iterator[tuple[str, Figure]]:
    defended, images = bench.defended(cell.defense), bench.splits.i1
    made = bench.attack(defended, cell.attack)
    clean = bench.evaluate(defended, images)
    attacked = bench.evaluate(defended, images, made.pixels, made.position)
    given = images, clean, attacked, made.pixels, replace(bench.testing, position=made.position)
    yield "sheet", draw_sheet(*given, defended)
    yield "lost", draw_lost(*given)
    (board,) = build_boards(records)
    yield "pr", draw_curves(board, "precision")
    yield "miss-rate", draw_curves(board, "miss_rate")
    if made.history:
        yield "loss", draw_loss_curve(made.history)

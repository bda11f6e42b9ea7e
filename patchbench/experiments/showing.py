"""The figures that show what happened in a cell, on the test images."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from matplotlib.figure import Figure

from patchbench.benchmark.run.grid import CellResult
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.run.pictures import draw_loss_curve, draw_lost, draw_sheet
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.plots import draw_curves, save_figure


def draw_cells(
    job: Job, cells: Sequence[Cell], results: Sequence[CellResult], suffix: str
) -> Iterator[Path]:
    """Write the figures of each cell that ran, beside its records."""
    bench = Workbench(job)
    for cell, result in zip(cells, results, strict=True):
        if result.folder:
            for name, figure in _figures(bench, cell, result.records):
                save_figure(figure, path := result.folder / f"{name}.{suffix}")
                yield path


def _figures(bench: Workbench, cell: Cell, records: list[Record]) -> Iterator[tuple[str, Figure]]:
    defended, images = bench.defended(cell.defense), bench.splits.i1
    made = bench.attack(defended, cell.attack)
    clean = bench.evaluate(defended, images)
    worn = bench.worn(defended, cell.attack, made, images)
    attacked = bench.evaluate(defended, images, worn, made.position)
    given = images, clean, attacked, worn, replace(bench.testing, position=made.position)
    yield "sheet", draw_sheet(*given, defended)
    yield "lost", draw_lost(*given)
    (board,) = build_boards(records)
    yield "pr", draw_curves(board, "precision")
    yield "miss-rate", draw_curves(board, "miss_rate")
    if made.history:
        yield "loss", draw_loss_curve(made.history)

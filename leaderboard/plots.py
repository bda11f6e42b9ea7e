"""A board's figures: the ranking, PR and miss-rate curves, and AP by patch size."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.scoring.records import FPPI_LEVELS, Record
from patchbench.leaderboard.boards import Board
from patchbench.leaderboard.comparison import ap, interval
from patchbench.leaderboard.seeds import Replicates, replicates

Curve = Literal["precision", "miss_rate"]

_MARKERS = "osD^vP"
_DASHES = "-", "--", "-.", (0, (5, 1, 1, 1, 1, 1))
_DOUBTED = "0.6"
_NAMES_LISTED, _NAME_WIDTH = 30, 30


def save_figure(figure: Figure, path: Path) -> None:
    """By its suffix. A PDF has TrueType fonts, since journals refuse Type 3."""
    if (kind := path.suffix.lower()[1:]) not in {"png", "pdf", "svg"}:
        raise UserError(f"{path}: end its name in .pdf, .svg or .png.")
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file := io.BytesIO(), format=kind, dpi=150)
    write_atomically(path, file.getvalue())


def draw_ranking(board: Board, seeds: bool = False) -> Figure:
    """A bar for each row. Its line spans the 95% interval or, with `seeds`, a standard deviation
    either way."""
    groups, axes = _groups(board, seeds)[:_NAMES_LISTED], _axes()
    for place, (group, colour) in enumerate(zip(groups, _colours(groups), strict=True)):
        row, deviation = group.rows[0], group.lowest.deviation or 0
        lowest = group.lowest.mean if seeds else row.lowest_ap
        span = (lowest - deviation, lowest + deviation) if seeds else interval(row.resampled)
        face = "white" if group.standing else colour
        axes.barh(place, lowest, 0.6, facecolor=face, edgecolor=colour, linewidth=1.5)
        (line,) = axes.plot(span, [place] * 2, color=_DOUBTED if colour == _DOUBTED else "k")
        (tick,) = axes.plot(group.means["clean"].mean, place, "k|", markersize=12)
    names = [_wrapped(name, lines=2) for name in _names(groups, axes)]
    axes.set_yticks(range(len(groups)), names, parse_math=False)
    axes.set(xlabel="Lowest AP under attack (%)", xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5))
    meanings = ["± 1 standard deviation" if seeds else "95% interval", "clean AP"]
    return _finish(axes, [line, tick], meanings, height=0.9 + 0.38 * len(groups))


def draw_curves(board: Board, kind: Curve, seeds: bool = False) -> Figure:
    """Each row under its strongest attack, and dotted when it is clean."""
    groups = [group for group in _groups(board, seeds) if curve_records(group, seeds)]
    if not groups:
        raise UserError("These records are older than the curves. Run their cells again.")
    axes, lines, colours = _axes(), [], _colours(groups)
    across = np.arange(101) if kind == "precision" else FPPI_LEVELS
    for index, (group, colour) in enumerate(zip(groups, colours, strict=True)):
        records = curve_records(group, seeds)
        attacked, clean = (
            np.mean([getattr(record, name) for record in records], axis=0)
            for name in (kind, f"clean_{kind}")
        )
        lines += axes.plot(across, attacked, color=colour, linestyle=_DASHES[index % len(_DASHES)])
        axes.plot(across, clean, ":", color=colour, linewidth=1)
    if kind == "precision":
        axes.set(xlabel="Recall (%)", ylabel="Precision (%)", xlim=(0, 100))
    else:
        axes.set(xlabel="False positives an image", ylabel="Miss rate (%)", xscale="log")
    axes.set_ylim(0, 102)
    attacks = (board.headings[curve_records(group, seeds)[0].attack] for group in groups)
    names = [
        f"{name}: {attack}" for name, attack in zip(_names(groups, axes), attacks, strict=True)
    ]
    return _finish(axes, [*lines, *axes.plot([], [], ":k", linewidth=1)], [*names, "with no patch"])


def curve_records(group: Replicates, seeds: bool = False) -> list[Record]:
    """The strongest run or, with `seeds`, every run of the strongest attack."""
    row = group.rows[0]
    runs = group.runs.get(group.strongest, []) if seeds else [row.strongest or row.clean]
    return [record for record in runs if record.precision]


def draw_sweep(series: Mapping[str, Mapping[float, Record]]) -> Figure:
    """Each line starts from its clean AP, at a size of 0, and has its 95% interval."""
    axes = _axes()
    for index, by_scale in enumerate(series.values()):
        records, scales = list(by_scale.values()), [0, *by_scale]
        aps = [records[0].clean_ap or 0, *map(ap, records)]
        runs = [records[0].clean_resampled, *(record.resampled for record in records)]
        low, high = zip(*map(interval, runs), strict=True)
        (line,) = axes.plot(scales, aps, marker=_MARKERS[index % len(_MARKERS)])
        axes.fill_between(scales, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="The patch's side, over the box's diagonal", ylabel="AP (%)", ylim=(-2, 102))
    return _finish(axes, list(axes.lines), list(series))


def _groups(board: Board, seeds: bool) -> list[Replicates]:
    return replicates(board) if seeds else [Replicates(row.name, [row]) for row in board.rows]


def _colours(groups: Sequence[Replicates]) -> list[str]:
    """A row that was tested less hard than others is grey, however high it lies."""
    best = min(group.standing for group in groups)
    bright = [f"C{n}" for n in range(10) if n != 7]  # That one is grey too.
    return [bright[i % 9] if g.standing == best else _DOUBTED for i, g in enumerate(groups)]


def _names(groups: Sequence[Replicates], axes: Axes) -> list[str]:
    """If none is ranked, the title says so once."""
    if all(group.standing for group in groups):
        axes.set_title("Not ranked: a full test could leave these lower", fontsize=10)
        return [group.name for group in groups]
    return [group.name + " (not ranked)" * bool(group.standing) for group in groups]


def _wrapped(name: str, lines: int = 3) -> str:
    return textwrap.fill(name, _NAME_WIDTH, max_lines=lines, placeholder="…")


def _axes() -> Axes:
    return Figure(layout="constrained").subplots()


def _finish(
    axes: Axes, marks: Sequence[Artist], names: Sequence[str], height: float = 3.8
) -> Figure:
    """The legend goes below, and the figure grows to hold it."""
    axes.grid(alpha=0.3)
    axes.set_axisbelow(True)
    wrapped = [_wrapped(name) for name in names[:_NAMES_LISTED]]
    columns = 3 if max(map(len, wrapped)) < _NAME_WIDTH * 0.6 else 2
    figure = axes.figure
    assert isinstance(figure, Figure)
    legend = figure.legend(
        marks[:_NAMES_LISTED],
        wrapped,
        loc="outside lower center",
        ncols=columns,
        frameon=False,
        fontsize=9,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.set_size_inches(6, height + legend.get_window_extent().height / figure.dpi)
    return figure

"""Clean against robust AP, and AP against patch size."""

from collections.abc import Mapping

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.boards import Board
from patchbench.leaderboard.comparison import ap, interval

_MARKERS = "osD^vP"


def draw_tradeoff(board: Board) -> Figure:
    figure = Figure(figsize=(8.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, row in enumerate(board.rows):
        clean, colour = row.clean.clean_ap or 0, f"C{index % 10}"
        axes.vlines(clean, *interval(row.resampled), colour, alpha=0.5)
        axes.plot(
            clean,
            row.lowest_ap,
            _MARKERS[index % len(_MARKERS)],
            color=colour,
            markersize=8,
            markerfacecolor=colour if row.rank else "white",
        )
    axes.set(xlabel="Clean AP (%)", ylabel="Lowest AP under attack (%)", ylim=(-2, 102))
    _finish(axes, [row.name + " (not ranked)" * (not row.rank) for row in board.rows])
    return figure


def draw_sweep(series: Mapping[str, Mapping[float, Record]]) -> Figure:
    """Each line starts from its clean AP, at a size of 0, and has its 95% interval."""
    figure = Figure(figsize=(8.5, 4.4), layout="constrained")
    axes = figure.subplots()
    for index, by_scale in enumerate(series.values()):
        records, scales = list(by_scale.values()), [0, *by_scale]
        aps = [records[0].clean_ap or 0, *map(ap, records)]
        runs = [records[0].clean_resampled, *(record.resampled for record in records)]
        low, high = zip(*map(interval, runs), strict=True)
        (line,) = axes.plot(scales, aps, marker=_MARKERS[index % len(_MARKERS)])
        axes.fill_between(scales, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    axes.set(xlabel="The patch's side, over the box's diagonal", ylabel="AP (%)", ylim=(-2, 102))
    _finish(axes, list(series))
    return figure


def _finish(axes: Axes, names: list[str]) -> None:
    axes.grid(alpha=0.3)
    legend = axes.legend(axes.lines, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)

"""The pictures that a cell leaves: its loss curve, and a sheet of before and after."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from torch import Tensor

from benchmark.context import Context
from benchmark.data.dataset import Box, Dataset
from benchmark.data.frames import Frame
from benchmark.evaluation import Evaluation, attacked_frames
from benchmark.fitting import History
from benchmark.metrics import Detections
from benchmark.placement import PATCH_CLASS

_SHOWN = 6
_TARGET_COLOUR, _PATCH_COLOUR, _TRUTH_COLOUR = "#00e676", "#ff4fd8", "#ffd600"


def draw_loss_curve(history: History) -> Figure:
    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    span = max(1, len(history.total) // 40)
    for label, values in (("J_obj + J_nps + J_tv", history.total), ("J_obj", history.objective)):
        smooth = np.convolve(values, np.ones(span) / span, "valid")
        axes.plot(np.arange(span, len(values) + 1), smooth, ".-", markersize=1, label=label)
    axes.set(xlabel="Step", ylabel=f"Loss (mean of {span} steps)" if span > 1 else "Loss")
    axes.set_title("Fitting the patch")
    axes.legend()
    axes.grid(alpha=0.3)
    return figure


def draw_sheet(
    dataset: Dataset,
    clean: Evaluation,
    attacked: Evaluation,
    patches: Sequence[Tensor],
    context: Context,
) -> Figure:
    """Images are taken at even steps through the dataset, whatever the attack did to them."""
    target, threshold = context.suite.threat.target, context.suite.scoring.threshold
    peopled = [i for i, sample in enumerate(dataset.samples) if len(sample.truth.counted(target))]
    shown = peopled[:: max(1, len(peopled) // _SHOWN)][:_SHOWN]
    rows = [("Clean", clean, patches[:0])] + ([("Patched", attacked, patches)] if patches else [])
    frames = [
        attacked_frames([dataset.samples[i] for i in shown], worn, context) for *_, worn in rows
    ]

    aspects = [frame.pixels.shape[2] / frame.pixels.shape[1] for frame in frames[0]]
    width, height = min(max(7, 2.8 * sum(aspects)), 24), 2.8 * len(rows) + 0.9
    figure = Figure(figsize=(width, height))
    margins = {
        "left": 0.35 / width,
        "right": 1 - 0.1 / width,
        "bottom": 0.45 / height,
        "top": 1 - 0.45 / height,
    }
    grid = figure.subplots(
        len(rows),
        len(shown),
        squeeze=False,
        width_ratios=aspects,
        gridspec_kw={**margins, "wspace": 0.03, "hspace": 0.03},
    )
    colours = {target: _TARGET_COLOUR, PATCH_CLASS: _PATCH_COLOUR}
    for cells, (name, evaluation, _), row in zip(grid, rows, frames, strict=True):
        cells[0].set_ylabel(name)
        for axes, index, frame in zip(cells, shown, row, strict=True):
            found = evaluation.detections[index]
            _draw_frame(axes, frame, found[found.scores >= threshold], target, colours)
    key = {f"{name} found, score ≥ {threshold:g}": colour for name, colour in colours.items()}
    key[f"{target} labelled"] = _TRUTH_COLOUR
    handles = [Patch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False)
    return figure


def _draw_frame(
    axes: Axes, frame: Frame, found: Detections, target: str, colours: dict[str, str]
) -> None:
    _, height, width = frame.pixels.shape
    axes.imshow(frame.pixels.permute(1, 2, 0).numpy(), extent=(0, width, height, 0))
    axes.set(xticks=[], yticks=[])
    for box in frame.truth.counted(target):
        _outline(axes, box, _TRUTH_COLOUR, ":")
    for box, score, label in found.rows():
        if label in colours:
            _outline(axes, box, colours[label], "-")
            tag = {"facecolor": colours[label], "pad": 1, "linewidth": 0}
            side = "top" if label == target else "bottom"
            axes.text(*box[:2], f"{score:.2f}", fontsize=7, va=side, bbox=tag, clip_on=True)


def _outline(axes: Axes, box: Box, colour: str, style: str) -> None:
    left, top, right, bottom = box
    shape = Rectangle(
        (left, top),
        right - left,
        bottom - top,
        fill=False,
        color=colour,
        linestyle=style,
        linewidth=1.4,
    )
    axes.add_patch(shape)

"""Loss curves, galleries of patches, and images with their detections."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch as Swatch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import resize
from torchvision.utils import make_grid

from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import Frame, to_bytes, to_picture
from patchbench.benchmark.data.tagging import GREEN, PINK, YELLOW, Tag, tagged
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import Evaluation, attacked_frames
from patchbench.benchmark.optim.fitting import SNAPSHOTS, History
from patchbench.benchmark.scoring.deployment import operating_threshold
from patchbench.benchmark.threat.patches import Patch
from patchbench.benchmark.threat.placement import PATCH_CLASS

_SHOWN = 6
_TILE = 96
_SIDE = 300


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
    patches: Sequence[Patch],
    context: Context,
) -> Figure:
    """Images are taken at even steps through the dataset, whatever the attack did to them."""
    target, scoring = context.suite.threat.target, context.suite.scoring
    threshold = operating_threshold(clean.truths, clean.detections, target, scoring)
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
    for cells, (name, evaluation, _), row in zip(grid, rows, frames, strict=True):
        cells[0].set_ylabel(name)
        for axes, index, frame in zip(cells, shown, row, strict=True):
            found = evaluation.detections[index]
            axes.imshow(_boxed(frame, found[found.scores >= threshold], target))
            axes.set(xticks=[], yticks=[])
    key = {f"{name} found, score ≥ {threshold:.2g}": c for name, c in _colours(target).items()}
    key[f"{target} labelled"] = YELLOW
    handles = [Swatch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False)
    return figure


def draw_gallery(panels: Mapping[str, Sequence[Tensor]]) -> Figure:
    """A titled grid of patches for each panel, with one run's snapshots to a row."""
    rows = math.ceil(len(panels) / 2)
    lines = max(math.ceil(len(patches) / SNAPSHOTS) for patches in panels.values())
    figure = Figure(
        figsize=(6 * min(len(panels), 2), rows * (0.6 * lines + 0.4)), layout="constrained"
    )
    for number, (title, patches) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, min(len(panels), 2), number)
        tiles = [resize(to_bytes(_on_white(patch)), [_TILE, _TILE]) for patch in patches]
        axes.imshow(to_picture(make_grid(tiles, SNAPSHOTS, padding=4, pad_value=255)))
        axes.set_title(title, parse_math=False)
        axes.set_axis_off()
    return figure


def _on_white(patch: Tensor) -> Tensor:
    return 1 - (1 - patch[:3]) * patch[3:].prod(0)


def _colours(target: str) -> dict[str, str]:
    return {target: GREEN, PATCH_CLASS: PINK}


def _boxed(frame: Frame, found: Detections, target: str) -> Image.Image:
    tags = [Tag(tuple(box), "", YELLOW) for box in frame.truth.counted(target)] + [
        Tag(box, f"{score:.2f}", colour)
        for box, score, label in found.rows()
        if (colour := _colours(target).get(label))
    ]
    return tagged(to_picture(frame.pixels), _SIDE, tags)

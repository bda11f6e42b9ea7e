"""Loss curves, galleries of patches, and images with their detections."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.patches import Patch as Swatch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import resize
from torchvision.utils import make_grid

from patchbench.benchmark.data.boxes import SIZES, Detections, size_of
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import Frame, stack, to_bytes, to_picture
from patchbench.benchmark.data.tagging import GREEN, PINK, YELLOW, Tag, tagged
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.shown import first_shown
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import Evaluation, attacked_frames
from patchbench.benchmark.optim.fitting import SNAPSHOTS, History
from patchbench.benchmark.scoring.deployment import Deployment, operating_threshold
from patchbench.benchmark.threat.patches import Worn
from patchbench.benchmark.threat.placement import PATCH_CLASS

_SHOWN = 6
_LOST, _LOST_ACROSS = 24, 8
_TILE = 96
_SIDE = 300


def draw_loss_curve(history: History) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    span = max(1, len(history.total) // 40)
    curves = {history.name: history.objective}
    if history.total != history.objective:
        curves["The same, with the printing losses"] = history.total
    for values in curves.values():
        smooth = np.convolve(values, np.ones(span) / span, "valid")
        axes.plot(np.arange(span, len(values) + 1), smooth, ".-", markersize=1)
    axes.set(xlabel="Step", ylabel=f"Loss (mean of {span} steps)" if span > 1 else "Loss")
    axes.set_title("The last run that fitted the patch")
    for text in axes.legend(axes.lines, list(curves)).get_texts():
        text.set_parse_math(False)
    axes.grid(alpha=0.3)
    return figure


def draw_sheet(
    dataset: Dataset,
    clean: Evaluation,
    attacked: Evaluation,
    patches: Worn,
    context: Context,
    defended: Detector | None = None,
) -> Figure:
    """Images are taken at even steps through the dataset, whatever the attack did to them. If
    `defended` alters them, a last row shows how."""
    target, scoring = context.suite.threat.target, context.suite.scoring
    threshold = operating_threshold(clean.truths, clean.detections, target, scoring)
    peopled = [i for i, sample in enumerate(dataset.samples) if len(sample.truth.counted(target))]
    shown = peopled[:: max(1, len(peopled) // _SHOWN)][:_SHOWN]
    rows = [("Clean", clean, ()), ("Patched", attacked, patches)][: 1 + bool(patches)]
    frames = [
        attacked_frames([dataset.samples[i] for i in shown], worn, context) for *_, worn in rows
    ]
    if defended and (altered := _as_defended(defended, frames[-1], context)):
        rows.append(("After the defense", *rows[-1][1:]))
        frames.append(altered)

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
    _add_key(figure, target, threshold, "lower center")
    return figure


def draw_lost(
    dataset: Dataset,
    clean: Evaluation,
    attacked: Evaluation,
    patches: Worn,
    context: Context,
) -> Figure:
    """The people who are found clean and lost under attack, at even steps from far to near."""
    target, scoring = context.suite.threat.target, context.suite.scoring
    seen = Deployment(attacked.truths, clean.detections, attacked.detections, target, scoring)
    people = [(i, box) for i, truth in enumerate(seen.truths) for box in truth.counted(target)]
    lost = np.flatnonzero(seen.found_clean & (seen.scores < seen.threshold))
    sizes = size_of(np.array([box for _, box in people]), scoring.image_size)
    by_height = sorted(lost, key=lambda person: (sizes[person], np.ptp(people[person][1][1::2])))
    shown = by_height[:: math.ceil(len(lost) / _LOST) or 1]
    lines = math.ceil(len(shown) / _LOST_ACROSS)
    figure = Figure(figsize=(1.4 * _LOST_ACROSS, 2.3 * lines + 0.8), layout="constrained")
    for place, person in enumerate(shown, 1):
        image, box = people[person]
        (frame,) = attacked_frames([dataset.samples[image]], patches, context)
        found = attacked.detections[image]
        picture = _boxed(frame, found[found.scores >= seen.threshold], target, scoring.image_size)
        centre, reach = (box[:2] + box[2:]) / 2, 0.6 * max(box[3] - box[1], 1.5 * (box[2] - box[0]))
        corners = centre + reach * np.array([[-2 / 3, -1], [2 / 3, 1]])
        axes = figure.add_subplot(lines, _LOST_ACROSS, place)
        axes.imshow(picture.crop(tuple(corners.round().ravel())))
        score = f"{seen.scores[person]:.2f}" if seen.scores[person] >= 0 else "no box"
        axes.set_title(f"{SIZES[sizes[person]]}: {score}", fontsize=9)
        axes.set_axis_off()
    figure.suptitle(
        f"{len(lost)} of the {seen.found_clean.sum()} found clean are lost, at a threshold of "
        f"{seen.threshold:.3g}. {len(shown)} are shown, each with their size and score."
    )
    _add_key(figure, target, seen.threshold, "outside lower center")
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


def _add_key(figure: Figure, target: str, threshold: float, place: Any) -> None:
    key = {f"{name} found, score ≥ {threshold:.3g}": c for name, c in _colours(target).items()}
    key[f"{target} labelled"] = YELLOW
    handles = [Swatch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc=place, ncols=3, frameon=False)


def _as_defended(defended: Detector, frames: list[Frame], context: Context) -> list[Frame]:
    """Empty if the defense leaves the images as they are, or shows its detector other shapes."""
    if not defended.members():
        return []
    frozen, altered = defended.frozen(context.compute.exact), []
    detect = partial(frozen.detect, scoring=context.suite.scoring)
    for frame in frames:
        image, (_, height, width) = stack([frame], context.compute.device), frame.pixels.shape
        with seeded("picture"), torch.no_grad():
            seen = first_shown(frozen, detect, image)
        if seen.shape != image.shape:
            return []
        pixels = to_bytes(seen.clamp(0, 1))[0, :, :height, :width].cpu()
        altered.append(replace(frame, pixels=pixels))
    same = all(a.pixels.equal(b.pixels) for a, b in zip(frames, altered, strict=True))
    return [] if same else altered


def _boxed(frame: Frame, found: Detections, target: str, side: int = _SIDE) -> Image.Image:
    tags = [Tag(tuple(box), "", YELLOW) for box in frame.truth.counted(target)] + [
        Tag(box, f"{score:.2f}", colour)
        for box, score, label in found.rows()
        if (colour := _colours(target).get(label))
    ]
    return tagged(to_picture(frame.pixels), side, tags)

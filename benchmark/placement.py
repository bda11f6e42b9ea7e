"""Where patches go, and how they are pasted. Only the pixels that a patch covers are touched."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from benchmark.compute import upload
from benchmark.data.dataset import Annotation, Truth
from benchmark.data.frames import Frame, to_bytes
from benchmark.settings import Threat

PATCH_CLASS = "patch"

Window = tuple[int, int, int, int]


@dataclass(frozen=True)
class Placement:
    """A square in an image's pixels, turned by `angle` radians, under some lighting."""

    x: float
    y: float
    side: float
    angle: float = 0.0
    contrast: float = 1.0
    brightness: float = 0.0


@dataclass(frozen=True, eq=False)
class Footprint:
    """The pixels that one image's patches cover, each listed once.

    `pixels` holds rows and columns. `look` holds, for each, the x and y at which to sample the
    patch, a gain, and three colour offsets. `windows` has the box round each patch.
    """

    pixels: np.ndarray
    look: np.ndarray
    windows: list[Window]


def draw_placements(truth: Truth, threat: Threat, rng: np.random.Generator) -> list[Placement]:
    """One on every target. Larger people are nearer, so theirs come last and lie on top."""
    boxes = truth.boxes[(truth.labels == threat.target) & ~truth.crowd].tolist()
    placements = []
    for left, top, right, bottom in sorted(boxes, key=lambda box: (box[3] - box[1], box)):
        turn, contrast, brightness = rng.uniform(-1, 1, 3).tolist()
        placements.append(
            Placement(
                x=(left + right) / 2,
                y=(top + bottom) / 2 - threat.lift * (bottom - top),
                side=threat.scale * math.hypot(right - left, bottom - top),
                angle=math.radians(turn * threat.rotation),
                contrast=1 + contrast * threat.contrast,
                brightness=brightness * threat.brightness,
            )
        )
    return placements


def draw_footprint(frame: Frame, threat: Threat, rng: np.random.Generator) -> Footprint:
    _, height, width = frame.pixels.shape
    footprint = cover(draw_placements(frame.truth, threat, rng), width, height)
    noise = rng.random((len(footprint.look), 3), dtype=np.float32)
    footprint.look[:, 3:] += (2 * noise - 1) * threat.noise
    return footprint


def cover(placements: Sequence[Placement], width: int, height: int) -> Footprint:
    """A pixel is covered if its centre is inside the square, so there is no blended fringe."""
    pixels, looks = [np.empty((0, 2), np.int64)], [np.empty((0, 6), np.float32)]
    windows: list[Window] = []
    taken = np.zeros((height, width), dtype=bool)
    for at in reversed(placements):
        cos, sin = math.cos(at.angle), math.sin(at.angle)
        reach = at.side * (abs(cos) + abs(sin)) / 2
        rows, columns = (
            np.arange(max(0, math.floor(centre - reach)), min(limit, math.ceil(centre + reach)))
            for centre, limit in ((at.y, height), (at.x, width))
        )
        dx, dy = (columns + 0.5 - at.x) * 2 / at.side, (rows[:, None] + 0.5 - at.y) * 2 / at.side
        u, v = cos * dx + sin * dy, cos * dy - sin * dx
        inside = (u >= -1) & (u < 1) & (v >= -1) & (v < 1) & ~taken[rows[:, None], columns]
        if not inside.any():
            continue
        row, column = np.nonzero(inside)
        row, column = rows[row], columns[column]
        taken[row, column] = True
        look = np.full((len(row), 6), at.brightness, dtype=np.float32)
        look[:, 0], look[:, 1], look[:, 2] = u[inside], v[inside], at.contrast
        pixels.append(np.stack([row, column], axis=1))
        looks.append(look)
        windows.append((int(column.min()), int(row[0]), int(column.max()) + 1, int(row[-1]) + 1))
    return Footprint(np.concatenate(pixels), np.concatenate(looks), windows)


def paste(images: Tensor, patch: Tensor, footprints: Sequence[Footprint]) -> Tensor:
    """Write `patch` into a batch in place, differentiably, with one warp for all of it."""
    image = np.repeat(np.arange(len(footprints)), [len(f.pixels) for f in footprints])
    row, column = np.concatenate([f.pixels for f in footprints]).T
    where = tuple(upload(index, images.device) for index in (image, row, column))
    colours = _colours(patch, upload(np.concatenate([f.look for f in footprints]), images.device))
    return images.permute(0, 2, 3, 1).index_put_(where, colours).permute(0, 3, 1, 2)


def patched(frame: Frame, patch: Tensor, footprint: Footprint) -> Frame:
    """The frame as a camera would store it, in 8 bits, with the patches among its labels."""
    pixels = frame.pixels.clone()
    row, column = torch.from_numpy(footprint.pixels).T
    pixels[:, row, column] = to_bytes(_colours(patch, torch.from_numpy(footprint.look))).T
    boxes = Truth.of(Annotation(PATCH_CLASS, window) for window in footprint.windows)
    return Frame(frame.id, pixels, frame.truth + boxes)


def _colours(patch: Tensor, look: Tensor) -> Tensor:
    grid = look[None, None, :, :2]
    sampled = grid_sample(patch[None], grid, padding_mode="border", align_corners=False)
    return (sampled[0, :, 0].T * look[:, 2:3] + look[:, 3:]).clamp(0, 1)

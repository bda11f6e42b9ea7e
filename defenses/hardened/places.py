"""Where training patches go: over far wider ranges than any suite's, and not on people alone.

A network takes every shortcut that it is offered. If a patch's size and place gave its wearer's
box away, or if a patch always meant a person, it would find people by their patches.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.data.boxes import diagonals
from patchbench.benchmark.data.dataset import Truth

_CLEAN_IMAGES, _ON_TARGETS, _ON_OTHERS = 0.15, 0.8, 0.3
_LONE_AN_IMAGE, _LONE_SIDES = 1.3, (14, 100)
_SCALES = 0.4, 1, 2  # The least, likeliest and most, in the threat's own scale.
_SMALLEST, _LARGEST = 6, 150
_ODD = 0.2  # The share that is turned by any angle; and so for oblong, round and soft-edged ones.


class Places(NamedTuple):
    """A row for each patch, in pixels and radians. `roundness` is 0 for a rectangle and 1 for an
    ellipse, and the edge fades over `feather` pixels. `wearer` matters only `on_target`."""

    image: np.ndarray
    centre: np.ndarray
    sides: np.ndarray
    angle: np.ndarray
    roundness: np.ndarray
    feather: np.ndarray
    wearer: np.ndarray
    on_target: np.ndarray

    def windows(self, extent: Sequence[int]) -> np.ndarray:
        """The whole pixels round each, within an image of that width and height."""
        cos, sin = (np.abs(f(self.angle))[:, None] for f in (np.cos, np.sin))
        reach = (cos * self.sides + sin * self.sides[:, ::-1]) / 2 + 1
        corners = np.hstack([np.floor(self.centre - reach), np.ceil(self.centre + reach)])
        return corners.clip(0, np.tile(extent, 2)).astype(np.int64)


def draw_places(
    truths: Sequence[Truth], extent: Sequence[int], threat: Threat, rng: np.random.Generator
) -> Places:
    truth, patched = reduce(add, truths), rng.random(len(truths)) >= _CLEAN_IMAGES
    patched[0] = True
    owner = np.repeat(np.arange(len(truths)), [len(each.boxes) for each in truths])
    is_target = (truth.labels == threat.target) & ~truth.ignore
    wears = patched[owner] & (rng.random(len(owner)) < np.where(is_target, _ON_TARGETS, _ON_OTHERS))
    boxes, worn = truth.boxes[wears], int(wears.sum())
    across, up = rng.triangular(-0.35, 0, 0.35, worn), rng.triangular(-0.45, 0, 0.35, worn)
    offsets = np.column_stack([across, -threat.lift - up]) * (boxes[:, 2:] - boxes[:, :2])
    scales = threat.scale * rng.triangular(*_SCALES, worn)

    lone = max(1, round(_LONE_AN_IMAGE * patched.sum()))
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2 + offsets, rng.beta(2, 2, (lone, 2)) * extent
    sides = scales * diagonals(boxes), log_uniform(*_LONE_SIDES, lone, rng)
    count = worn + lone

    def sometimes(low: float, high: float, usual: np.ndarray | float) -> np.ndarray:
        return np.where(rng.random(count) < _ODD, rng.uniform(low, high, count), usual)

    stretch = np.exp(sometimes(-0.4, 0.4, 0))[:, None] ** [1, -1]
    return Places(
        image=np.concatenate([owner[wears], rng.choice(np.flatnonzero(patched), lone)]),
        centre=np.concatenate(centres).clip(1, np.subtract(extent, 1)),
        sides=np.concatenate(sides).clip(_SMALLEST, _LARGEST)[:, None] * stretch,
        angle=sometimes(-np.pi, np.pi, rng.normal(0, 0.25, count)),
        roundness=sometimes(0, 1.5, 0).clip(max=1),
        feather=sometimes(0.5, 5, 1),
        wearer=np.concatenate([boxes, np.tile([0, 0, 1, 1], (lone, 1))]),
        on_target=np.concatenate([is_target[wears], np.zeros(lone, bool)]),
    )


def log_uniform(low: float, high: float, count: int, rng: np.random.Generator) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), count))

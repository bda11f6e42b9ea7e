"""Small views round each person, at the scale of one size of person.

Most of a photograph is background, which a patch does not change. Fitting on close-ups skips it,
and lets a near person, reduced, stand for a far one.
"""

from typing import NamedTuple

import numpy as np
import torch
from torchvision.transforms.v2.functional import resize

from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.boxes import SIZE_BOUNDS, SIZES, diagonals, share_inside
from patchbench.benchmark.data.dataset import Dataset, Sample, Truth
from patchbench.benchmark.data.frames import GREY, STRIDE, Frame, Frames, TensorCache

_BOUNDS = (0.15, *SIZE_BOUNDS, 0.7)  # Of the sizes that people are brought to.
_MOST_ENLARGED = 1.25
_MARGIN = 0.15, 0.04  # Across and down, in long sides: the context that a view adds to a person.
_FITTING = 90  # The percentage of people that the view's shape holds whole.
_IN_VIEW = 0.7  # Someone who shows less than this is not counted.


class _View(NamedTuple):
    sample: Sample
    box: np.ndarray  # After the zoom.
    zoom: float


class CloseUps:
    """One for each person who is, or can be brought to, the `size`. All have one shape."""

    def __init__(
        self, dataset: Dataset, target: str, size: int, long_side: int, frames: Frames
    ) -> None:
        self._target, self._long_side, self._frames = target, long_side, frames
        self._name, self._pixels = SIZES[size], TensorCache()
        low, high = self._range = long_side * np.array(_BOUNDS[size : size + 2])
        rng, views = stream("close-ups", size), []
        for sample in dataset.samples:
            boxes = sample.truth.counted(target) * long_side / max(sample.width, sample.height)
            for box, diagonal in zip(boxes, diagonals(boxes).tolist(), strict=True):
                wanted = rng.uniform(low, high)
                if diagonal <= high and (diagonal >= low or not size):
                    wanted = diagonal
                views.append(_View(sample, box * wanted / diagonal, wanted / diagonal))
        self._views = [view for view in views if view.zoom <= _MOST_ENLARGED] or views
        sides = np.percentile([v.box[2:] - v.box[:2] for v in self._views], _FITTING, axis=0)
        wanted = np.minimum(sides + long_side * np.array(_MARGIN), long_side)
        self._shape = (np.round(wanted / STRIDE).clip(min=2) * STRIDE).astype(int)

    def __len__(self) -> int:
        return len(self._views)

    def draw(self, count: int, rng: np.random.Generator) -> list[Frame]:
        chosen = rng.choice(len(self), count, replace=len(self) < count)
        return list(map(self._frame, chosen.tolist()))

    def _frame(self, index: int) -> Frame:
        sample, box, zoom = self._views[index]
        whole = self._frames.load(sample, self._long_side)
        zoomed = np.ceil(np.array(whole.pixels.shape[:0:-1]) * zoom).astype(int)
        # Off centre, so that people meet the detector's grid in every phase.
        centre = (box[:2] + box[2:]) / 2 + stream("close-up", index).uniform(-8, 8, 2)
        corner = (centre - self._shape / 2).clip(max=zoomed - self._shape).clip(min=0).astype(int)
        extent = np.minimum(self._shape, zoomed)

        def cut() -> torch.Tensor:
            pixels: torch.Tensor = resize(whole.pixels, zoomed[::-1].tolist())
            (left, top), (width, height) = corner, extent
            view = pixels.new_full((3, *self._shape[::-1]), GREY)
            view[:, :height, :width] = pixels[:, top : top + height, left : left + width]
            return view

        truth = whole.truth.scaled(zoom, zoom)
        boxes = truth.boxes - np.tile(corner, 2)
        shown = share_inside(boxes, np.array([[0, 0, *extent]]))[:, 0]
        other = (shown < _IN_VIEW) | (diagonals(boxes) > _MOST_ENLARGED * self._range[1])
        truth = Truth(boxes, truth.labels, truth.ignore | other, truth.crowd)[shown > 0]
        name = f"{sample.id}, {self._name} close-up {index}"
        return Frame(name, self._pixels.get(index, cut), truth)

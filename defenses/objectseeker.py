"""ObjectSeeker (Xiang, Valtchanov, Mahloujifar and Mittal, 2023).

The detector runs again with each side of each of several lines blacked out. Some view lacks the
patch, and sure boxes from such views are added where the plain image gave none.
"""

import math
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from patchbench.benchmark.config.settings import Fraction, Scoring
from patchbench.benchmark.data.boxes import Detections, iou, share_inside
from patchbench.benchmark.detectors.base import Detector, Differentiable, differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense

_EXPLAINED = 0.6  # A masked view's box that lies this far inside a plain one adds nothing.
_SAME_OBJECT = 0.9
_PLAIN_SHARE = 0.5  # Of an attack's images. The plain view decides most people, so it gets most.


class ObjectSeeker(Defense):
    def __init__(
        self, lines: Annotated[int, Field(ge=1, le=100)] = 3, confidence: Fraction = 0.5
    ) -> None:
        self._lines, self._confidence = lines, confidence

    def build(self, detector: Detector, context: Context) -> Detector:
        return _Seeker(detector, self._lines, self._confidence)


class _Seeker(Differentiable):
    family = "_Seeker"
    half_precision = True
    has_surrogate = True

    def __init__(self, inner: Detector, lines: int, confidence: float) -> None:
        super().__init__()
        self.inner, self.classes = inner, inner.classes
        self._lines, self._confidence = lines, confidence
        self.identity = f"objectseeker({lines}, {confidence})"

    def candidates(self, images: Tensor) -> Candidates:
        """One view of each image, at random. A maximum over views would have no gradient."""
        masks = self._masks(images)
        chosen = masks[torch.randint(len(masks), (len(images),))]
        chosen[(torch.rand(len(images)) < _PLAIN_SHARE).to(images.device)] = True
        return differentiable(self.inner).candidates(images * chosen)

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        sure = scoring.model_copy(update={"score_floor": self._confidence})
        views = [self.inner.detect(images.clone(), scoring)]
        views += [self.inner.detect(images * mask, sure) for mask in self._masks(images)]
        return [
            merge(plain, Detections.joined(masked), scoring)
            for plain, *masked in zip(*views, strict=True)
        ]

    def _masks(self, images: Tensor) -> Tensor:
        """Views x 1 x H x W, true where each keeps the image: before each line, then after it."""
        rows, columns = (torch.arange(length, device=images.device) for length in images.shape[2:])
        before = [
            (places < line).expand(1, *images.shape[2:])
            for places in (rows[:, None], columns)
            for step in [math.ceil(len(places) / (self._lines + 1))]
            for line in range(step, len(places), step)
        ]
        return torch.stack([*before, *(~mask for mask in before)])


def merge(plain: Detections, masked: Detections, scoring: Scoring) -> Detections:
    """Prune the masked views' boxes, unite those that are left, and add them to the plain ones."""
    sure = plain[plain.scores >= scoring.threshold]
    explained = (share_inside(masked.boxes, sure.boxes) >= _EXPLAINED) & _alike(masked, sure)
    masked = masked[~explained.any(axis=1)]
    linked = (share_inside(masked.boxes, masked.boxes) >= _SAME_OBJECT) & _alike(masked, masked)
    count, cluster = connected_components(linked, directed=False)
    united = Detections.of(
        [
            (
                (*part.boxes[:, :2].min(0), *part.boxes[:, 2:].max(0)),
                part.scores.max(),
                part.labels[0],
            )
            for part in (masked[cluster == number] for number in range(count))
        ]
    )
    # AP also counts the faint plain boxes, and one that a new box repeats would be a false one.
    overlaps = iou(plain.boxes, united.boxes)
    repeated = ((overlaps > scoring.nms_iou) & _alike(plain, united)).any(axis=1)
    return Detections.joined([plain[~repeated | (plain.scores >= scoring.threshold)], united])


def _alike(these: Detections, those: Detections) -> np.ndarray:
    same: np.ndarray = these.labels[:, None] == those.labels
    return same

"""A detector's final boxes, and how boxes overlap. Neither needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from patchbench.benchmark.data.dataset import Box

# A person's size is their box's diagonal, over the image's long side.
SIZES = ("far", "middle", "near")
SIZE_BOUNDS = (1 / 3, 1 / 2)
_FAR_AWAY = (-1e6, -1e6, 1 - 1e6, 1 - 1e6)


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's final boxes: N x 4, xyxy in its pixels, with N scores in [0, 1] and N names."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[tuple[Box, float, str]]) -> "Detections":
        """From a box, a score and a class name for each."""
        return cls(
            np.array([box for box, _, _ in rows], dtype=float).reshape(-1, 4),
            np.array([score for _, score, _ in rows], dtype=float),
            np.array([label for _, _, label in rows], dtype=str),
        )

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        columns = zip(*(vars(part).values() for part in (cls.of([]), *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def rows(self) -> list[tuple[Box, float, str]]:
        boxes = map(tuple, self.boxes.tolist())
        return list(zip(boxes, self.scores.tolist(), self.labels.tolist(), strict=True))

    def sure(self, label: str, threshold: float) -> "Detections":
        """Those of one class that score at least `threshold`."""
        return self[(self.labels == label) & (self.scores >= threshold)]

    def best(self, count: int | None, label: str | None = None) -> "Detections":
        """The surest `count` of each class, or of one. Equal scores go by position, so that their
        order in a file does not matter."""
        order = np.lexsort((*self.boxes.T, -self.scores))
        labels = self.labels[order]
        names = np.unique(labels).tolist() if label is None else [label]
        kept = [np.flatnonzero(labels == name)[:count] for name in names]
        return self[order[np.sort(np.concatenate([np.empty(0, int), *kept]))]]

    def __getitem__(self, keep: np.ndarray) -> "Detections":
        return Detections(self.boxes[keep], self.scores[keep], self.labels[keep])


def diagonals(boxes: np.ndarray) -> np.ndarray:
    lengths: np.ndarray = np.linalg.norm(boxes[:, 2:] - boxes[:, :2], axis=1)
    return lengths


def size_of(boxes: np.ndarray, long_side: float) -> np.ndarray:
    """For each box, an index into `SIZES`."""
    sizes: np.ndarray = np.digitize(diagonals(boxes) / long_side, SIZE_BOUNDS)
    return sizes


def share_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return shared_over(boxes, others, np.True_)


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return shared_over(boxes, others, np.False_)


def shared_over(
    boxes: np.ndarray, others: np.ndarray, own_area: np.ndarray | np.bool_
) -> np.ndarray:
    """The area that each pair shares, over the box's own area or else over their union."""
    found, true = boxes[:, None], others[None]
    sides = np.minimum(found[..., 2:], true[..., 2:]) - np.maximum(found[..., :2], true[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    found_area, true_area = ((b[..., 2:] - b[..., :2]).prod(axis=2) for b in (found, true))
    whole = np.where(own_area, found_area, found_area + true_area - shared)
    overlaps = np.zeros(shared.shape)
    np.divide(shared, whole, out=overlaps, where=whole > 0)
    return overlaps


def padded_boxes(boxes: Sequence[np.ndarray]) -> np.ndarray:
    """Each image's boxes as one float32 array, filled up with boxes that overlap nothing."""
    padded = np.tile(np.array(_FAR_AWAY, np.float32), (len(boxes), max(1, *map(len, boxes)), 1))
    for row, own in zip(padded, boxes, strict=True):
        row[: len(own)] = own
    return padded

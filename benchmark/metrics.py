"""Average precision, recall and false positives. All rates are in percent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from benchmark.data.dataset import Box, Truth
from benchmark.settings import APRule, Scoring

_COCO_MAX_DETECTIONS = 100
_HIT, _FALSE, _IGNORED = 1, 0, -1


@dataclass(frozen=True, eq=False)
class Detections:
    """One image's final boxes: N x 4, with N scores and N class names."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[tuple[Box, float, str]]) -> "Detections":
        return cls(
            np.array([box for box, _, _ in rows], dtype=float).reshape(-1, 4),
            np.array([score for _, score, _ in rows], dtype=float),
            np.array([label for _, _, label in rows], dtype=str),
        )

    def rows(self) -> list[tuple[Box, float, str]]:
        boxes = map(tuple, self.boxes.tolist())
        return list(zip(boxes, self.scores.tolist(), self.labels.tolist(), strict=True))

    def __getitem__(self, keep: np.ndarray) -> "Detections":
        return Detections(self.boxes[keep], self.scores[keep], self.labels[keep])


class ClassScore(BaseModel):
    """`ap` and `recall` are None for a class with no truth.

    `recall` and `false_positives` count the detections at or above the threshold.
    """

    ap: float | None
    recall: float | None
    false_positives: int
    objects: int
    images: int


def score_class(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> ClassScore:
    scores, hits, objects = _outcomes(truths, detections, label, scoring)
    confident = hits[scores >= scoring.threshold]
    return ClassScore(
        ap=100 * _average_precision(scores, hits, objects, scoring.ap_rule) if objects else None,
        recall=100 * int(confident.sum()) / objects if objects else None,
        false_positives=int((~confident).sum()),
        objects=objects,
        images=len(truths),
    )


def precision_curve(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """The best precision at each recall of 0, 1, ... 100 percent or more."""
    scores, hits, objects = _outcomes(truths, detections, label, scoring)
    found, precision = _envelope(scores, hits)
    return _at_recalls(found / max(objects, 1), 100 * precision, np.arange(101) / 100)


def _outcomes(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> tuple[np.ndarray, np.ndarray, int]:
    """The scores of the detections that count, which of them are hits, and how many objects."""
    matched = [
        _match(truth[truth.labels == label], found[found.labels == label], scoring)
        for truth, found in zip(truths, detections, strict=True)
    ]
    scores, outcomes = np.concatenate([np.empty((2, 0)), *matched], axis=1)
    counted = outcomes != _IGNORED
    return scores[counted], outcomes[counted] == _HIT, sum(len(t.counted(label)) for t in truths)


def _match(truth: Truth, found: Detections, scoring: Scoring) -> np.ndarray:
    """Two rows: the detections' scores, and their outcomes. Surer detections choose first."""
    coco = scoring.ap_rule == "coco"
    # Equal scores are ordered by position, so that their order in a file does not matter.
    order = np.lexsort((*found.boxes.T, -found.scores))
    found = found[order[: _COCO_MAX_DETECTIONS if coco else None]]
    overlaps = _overlaps(found.boxes, truth)
    outcomes = np.full(len(overlaps), _FALSE)
    taken = np.zeros(len(truth.boxes), dtype=bool)
    for index in np.flatnonzero((overlaps >= scoring.match_iou).any(axis=1)):
        close = overlaps[index] >= scoring.match_iou
        # COCO takes the best object that is still free, and an ignored one only failing that.
        # VOC looks at the best object alone.
        eligible = close & (~taken | truth.crowd) if coco else close
        preferred = eligible & ~(truth.ignore if coco else truth.crowd)
        if not eligible.any():
            continue
        best = np.where(preferred if preferred.any() else eligible, overlaps[index], -1).argmax()
        if truth.ignore[best]:
            outcomes[index] = _IGNORED
        elif not taken[best]:
            outcomes[index] = _HIT
        taken[best] = True
    return np.stack([found.scores, outcomes])


def _overlaps(boxes: np.ndarray, truth: Truth) -> np.ndarray:
    """IoU with each object; for a crowd, the share of the detection that lies inside it."""
    found, true = boxes[:, None], truth.boxes[None]
    sides = np.minimum(found[..., 2:], true[..., 2:]) - np.maximum(found[..., :2], true[..., :2])
    shared = sides.clip(min=0).prod(axis=2)
    found_area, true_area = ((b[..., 2:] - b[..., :2]).prod(axis=2) for b in (found, true))
    whole = np.where(truth.crowd, found_area, found_area + true_area - shared)
    overlaps = np.zeros(shared.shape)
    np.divide(shared, whole, out=overlaps, where=whole > 0)
    return overlaps


def _average_precision(scores: np.ndarray, hits: np.ndarray, objects: int, rule: APRule) -> float:
    found, precision = _envelope(scores, hits)
    if rule == "voc":
        return float(np.diff(found, prepend=0) @ precision / objects)
    # COCO's levels are pycocotools' own floats, a few of which lie a hair above k / 100.
    levels = np.linspace(0, 1, 101) if rule == "coco" else np.arange(11) / 10
    return float(_at_recalls(found / objects, precision, levels).mean())


def _envelope(scores: np.ndarray, hits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """At each threshold, the objects found, and the best precision there or at a lower one."""
    order = np.argsort(-scores)
    # No threshold can part equal scores, so the curve has a point after the last of them only.
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    found = np.cumsum(hits[order])[ends]
    return found, np.maximum.accumulate((found / (ends + 1))[::-1])[::-1]


def _at_recalls(recall: np.ndarray, precision: np.ndarray, levels: np.ndarray) -> np.ndarray:
    return np.append(precision, 0).take(np.searchsorted(recall, levels))

"""Average precision, recall and false positives. All rates are in percent."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import BaseModel

from benchmark.data.dataset import Box, Truth
from benchmark.hashing import stream
from benchmark.settings import APRule, Scoring

_COCO_MAX_DETECTIONS = 100
RESAMPLES = 1000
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

    @classmethod
    def joined(cls, parts: Sequence["Detections"]) -> "Detections":
        return cls.of([row for part in parts for row in part.rows()])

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
    scores, hits, _, counts = _outcomes(truths, detections, label, scoring)
    objects = int(counts.sum())
    confident = hits[scores >= scoring.threshold]
    return ClassScore(
        ap=100 * _average_precision(*_envelope(scores, hits), objects, scoring.ap_rule)
        if objects
        else None,
        recall=100 * int(confident.sum()) / objects if objects else None,
        false_positives=int((~confident).sum()),
        objects=objects,
        images=len(truths),
    )


def precision_curve(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """The best precision at each recall of 0, 1, ... 100 percent or more."""
    scores, hits, _, counts = _outcomes(truths, detections, label, scoring)
    found, precision = _envelope(scores, hits)
    return _at_recalls(found / max(counts.sum(), 1), 100 * precision, np.arange(101) / 100)


def resampled_aps(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> list[float]:
    """AP on bootstrap resamples of the images. Every result on a dataset gets the same resamples,
    so that any two can be compared pair by pair."""
    scores, hits, images, counts = _outcomes(truths, detections, label, scoring)
    order = np.argsort(-scores)  # Sorting what is sorted is then quick.
    scores, hits, images = scores[order], hits[order], images[order]
    rng = stream("bootstrap")
    aps: list[float] = []
    while counts.any() and len(aps) < RESAMPLES:
        copies = np.bincount(rng.integers(len(truths), size=len(truths)), minlength=len(truths))
        if objects := int(copies @ counts):
            curve = _envelope(scores.repeat(copies[images]), hits.repeat(copies[images]))
            aps.append(round(100 * _average_precision(*curve, objects, scoring.ap_rule), 2))
    return aps


def seen_objects(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """For each object that counts, whether a detection at the threshold matches it."""
    seen = [
        (iou(truth.counted(label), _sure(found, label, scoring)) >= scoring.match_iou).any(axis=1)
        for truth, found in zip(truths, detections, strict=True)
    ]
    return np.concatenate(seen)


def mistaken_share(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    decoy: str,
    label: str,
    scoring: Scoring,
) -> float | None:
    """Of the images with a `decoy`, the share in which it lies mostly inside a `label` that is
    found at the threshold and is no labelled one."""
    mistaken = []
    for truth, found in zip(truths, detections, strict=True):
        if len(decoys := truth.counted(decoy)):
            boxes = _sure(found, label, scoring)
            real = iou(boxes, truth.boxes[truth.labels == label]) >= scoring.match_iou
            mistaken.append((share_inside(decoys, boxes[~real.any(axis=1)]) > 0.5).any())
    return 100 * float(np.mean(mistaken)) if mistaken else None


def _sure(found: Detections, label: str, scoring: Scoring) -> np.ndarray:
    return found[(found.labels == label) & (found.scores >= scoring.threshold)].boxes


def _outcomes(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The score, success and image of each detection that counts; and each image's objects."""
    matched = [
        _match(truth[truth.labels == label], found[found.labels == label], scoring)
        for truth, found in zip(truths, detections, strict=True)
    ]
    scores, outcomes = np.concatenate([np.empty((2, 0)), *matched], axis=1)
    counted = outcomes != _IGNORED
    images = np.arange(len(matched)).repeat([len(pair[0]) for pair in matched] or 0)
    counts = np.array([len(truth.counted(label)) for truth in truths], dtype=int)
    return scores[counted], outcomes[counted] == _HIT, images[counted], counts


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
    return _shared_over(boxes, truth.boxes, truth.crowd)


def share_inside(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _shared_over(boxes, others, np.True_)


def iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _shared_over(boxes, others, np.False_)


def _shared_over(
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


def _average_precision(
    found: np.ndarray, precision: np.ndarray, objects: int, rule: APRule
) -> float:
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

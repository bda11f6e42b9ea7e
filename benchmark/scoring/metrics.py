"""Average precision, recall and false positives. All rates are in percent."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from patchbench.benchmark.config.settings import APRule, Scoring
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.boxes import Detections, iou, shared_over
from patchbench.benchmark.data.dataset import Truth

_COCO_MAX_DETECTIONS = 100
RESAMPLES = 1000
_FALSE, _IGNORED = -1, -2  # In place of the index of the object that a detection found.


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
    return score_each(truths, detections, [label], scoring)[label]


def score_each(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    labels: Sequence[str],
    scoring: Scoring,
) -> dict[str, ClassScore]:
    """Several classes, in one pass over the images."""
    outcomes = _outcomes(truths, detections, labels, scoring)
    counts = Counter(label for truth in truths for label in truth.labels[~truth.ignore].tolist())

    def score(label: str, objects: int) -> ClassScore:
        own = outcomes.labels == label
        scores, hits = outcomes.scores[own], outcomes.hits[own]
        confident, curve = hits[scores >= scoring.threshold], _envelope(scores, hits)
        return ClassScore(
            ap=100 * _average_precision(*curve, objects, scoring.ap_rule) if objects else None,
            recall=100 * int(confident.sum()) / objects if objects else None,
            false_positives=int((~confident).sum()),
            objects=objects,
            images=len(truths),
        )

    return {label: score(label, counts[label]) for label in labels}


def precision_curve(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """The best precision at each recall of 0, 1, ... 100 percent or more."""
    scores, hits, _, _ = _outcomes(truths, detections, [label], scoring)
    found, precision = _envelope(scores, hits)
    objects = sum(len(truth.counted(label)) for truth in truths)
    return _at_recalls(found / max(objects, 1), 100 * precision, np.arange(101) / 100)


def resampled_aps(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> list[float]:
    """AP on bootstrap resamples of the images. Every result on a dataset gets the same resamples,
    so that any two can be compared pair by pair."""
    scores, hits, images, _ = _outcomes(truths, detections, [label], scoring)
    counts = np.array([len(truth.counted(label)) for truth in truths], dtype=int)
    order = np.argsort(-scores)  # Sorting what is sorted is then quick.
    # False boxes below the last hit change no AP, and with no floor they are most of them.
    order = order[scores[order] >= scores[hits].min(initial=np.inf)]
    scores, hits, images = scores[order], hits[order], images[order]
    rng = stream("bootstrap")
    aps: list[float] = []
    while counts.any() and len(aps) < RESAMPLES:
        copies = np.bincount(rng.integers(len(truths), size=len(truths)), minlength=len(truths))
        if objects := int(copies @ counts):
            curve = _envelope(scores.repeat(copies[images]), hits.repeat(copies[images]))
            aps.append(round(100 * _average_precision(*curve, objects, scoring.ap_rule), 2))
    return aps


def object_scores(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """For each object that counts, the best score of a box that matches it, or -1 if none does."""
    scores = []
    for truth, found in zip(truths, detections, strict=True):
        matches = iou(truth.counted(label), found.boxes) >= scoring.match_iou
        matching = np.where(matches & (found.labels == label), found.scores, -1)
        scores.append(matching.max(axis=1, initial=-1))
    return np.concatenate(scores)


def matched(
    truth: Truth, found: Detections, label: str, scoring: Scoring
) -> tuple[np.ndarray, Detections]:
    """For each object that counts, the score of the box that AP credits it with, or -1. Then the
    false boxes."""
    ranked = _ranked(found, {label}, scoring)
    objects, scores = _match(truth, ranked, scoring), np.full(len(truth.boxes), -1.0)
    scores[objects[objects >= 0]] = ranked.scores[objects >= 0]
    return scores[(truth.labels == label) & ~truth.ignore], ranked[objects == _FALSE]


def average_precision(object_scores: np.ndarray, false_scores: np.ndarray, rule: APRule) -> float:
    """From what `matched` gives, over any number of images."""
    found = object_scores[object_scores >= 0]
    scores = np.concatenate([found, false_scores])
    curve = _envelope(scores, np.arange(len(scores)) < len(found))
    return 100 * _average_precision(*curve, max(1, len(object_scores)), rule)


class _Outcomes(NamedTuple):
    """Of each detection that counts."""

    scores: np.ndarray
    hits: np.ndarray
    images: np.ndarray
    labels: np.ndarray


def _outcomes(
    truths: Sequence[Truth],
    detections: Sequence[Detections],
    labels: Sequence[str],
    scoring: Scoring,
) -> _Outcomes:
    wanted = set(labels)
    ranked = [_ranked(found, wanted, scoring) for found in detections]
    objects = (_match(truth, found, scoring) for truth, found in zip(truths, ranked, strict=True))
    outcomes, pooled = np.concatenate([np.empty(0), *objects]), Detections.joined(ranked)
    images = np.arange(len(ranked)).repeat([len(found.scores) for found in ranked] or 0)
    columns = pooled.scores, outcomes >= 0, images, pooled.labels
    return _Outcomes(*(column[outcomes != _IGNORED] for column in columns))


def _ranked(found: Detections, wanted: set[str], scoring: Scoring) -> Detections:
    ranked = found.best(_COCO_MAX_DETECTIONS if scoring.ap_rule == "coco" else None)
    return ranked[np.array([label in wanted for label in ranked.labels.tolist()], dtype=bool)]


def _match(truth: Truth, ranked: Detections, scoring: Scoring) -> np.ndarray:
    """The object that each detection finds. A crowd overlaps one by the share that lies inside."""
    coco = scoring.ap_rule == "coco"
    overlaps = shared_over(ranked.boxes, truth.boxes, truth.crowd)
    close = (overlaps >= scoring.match_iou) & (ranked.labels[:, None] == truth.labels)
    # COCO takes the best object that is still free, and an ignored one only failing that.
    # VOC looks at the best object alone.
    preference = overlaps + ~(truth.ignore if coco else truth.crowd)
    outcomes, taken = np.full(len(overlaps), _FALSE), np.zeros(len(truth.boxes), dtype=bool)
    for index in np.flatnonzero(close.any(axis=1)):
        eligible = close[index] & (~taken | truth.crowd) if coco else close[index]
        best = (preference[index] * eligible).argmax()
        if not eligible[best]:
            continue
        if truth.ignore[best]:
            outcomes[index] = _IGNORED
        elif not taken[best]:
            outcomes[index] = best
        taken[best] = True
    return outcomes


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
    reached: np.ndarray = np.append(precision, 0).take(np.searchsorted(recall, levels))
    return reached

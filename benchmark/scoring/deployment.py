"""What a deployed system would see: each person found or lost, at one threshold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.data.boxes import SIZES, Detections, iou, share_inside, size_of
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.scoring.metrics import matched, object_scores
from patchbench.benchmark.scoring.records import FPPI_LEVELS


def operating_threshold(
    truths: Sequence[Truth], clean: Sequence[Detections], label: str, scoring: Scoring
) -> float:
    """The lowest that gives at most `fppi` false positives an image, or else the suite's own."""
    if scoring.fppi is None:
        return scoring.threshold
    return _allowing(scoring.fppi * len(truths), _false_scores(truths, clean, label, scoring))


def miss_rates(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    """The percentage of people who are missed at each of `FPPI_LEVELS`, on these same images."""
    people, false = zip(
        *(matched(*pair, label, scoring) for pair in zip(truths, detections, strict=True)),
        strict=True,
    )
    scores = Detections.joined(false).scores
    thresholds = np.array([_allowing(level * len(truths), scores) for level in FPPI_LEVELS])
    rates: np.ndarray = 100 * (np.concatenate(people) < thresholds[:, None]).mean(axis=1)
    return rates


def _allowing(count: float, false_scores: np.ndarray) -> float:
    too_many = np.sort(false_scores)[::-1][int(round(count, 6)) :]
    return float(np.nextafter(too_many[0], np.inf)) if len(too_many) else 0.0


@dataclass(frozen=True)
class Deployment:
    """The threshold is set on the `clean` detections, and kept under attack. Rates are percent."""

    truths: Sequence[Truth]
    clean: Sequence[Detections]
    attacked: Sequence[Detections]
    label: str
    scoring: Scoring

    @cached_property
    def threshold(self) -> float:
        return operating_threshold(self.truths, self.clean, self.label, self.scoring)

    @cached_property
    def scores(self) -> np.ndarray:
        """For each person, the score of their box under attack, or -1."""
        return self._scores(self.attacked)

    @property
    def hidden(self) -> float | None:
        """Of the people who are found clean, the share that is lost."""
        return _percent(self.scores[self.found_clean] < self.threshold)

    def decoy_rate(self, decoy: str) -> float | None:
        """Of the images with a `decoy`, the share in which it lies mostly inside a false box."""
        lone = self._beside_false_boxes(decoy)
        return _percent(np.array([(share_inside(*both) > 0.5).any() for both in lone]))

    def appear_rate(self, patch: str) -> float | None:
        """The share of patches that make a false box: one that holds most of the patch, or that
        lies mostly on it."""
        made = [
            (np.maximum(share_inside(patches, false), share_inside(false, patches).T) > 0.5).any(1)
            for patches, false in self._beside_false_boxes(patch)
        ]
        return _percent(np.concatenate(made)) if made else None

    def _beside_false_boxes(self, patch: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for truth, found in zip(self.truths, self.attacked, strict=True):
            if len(patches := truth.counted(patch)):
                boxes = found.sure(self.label, self.threshold).boxes
                overlaps = iou(boxes, truth.boxes[truth.labels == self.label])
                yield patches, boxes[(overlaps < self.scoring.match_iou).all(axis=1)]

    def figures(self, each_person: bool) -> dict[str, Any]:
        """A record's fields for it, if the protocol sets a rate of false positives."""
        if self.scoring.fppi is None:
            return {}
        by_image = [truth.counted(self.label) for truth in self.truths]
        people, images = np.concatenate(by_image), np.arange(len(by_image))
        found, sizes = self.scores >= self.threshold, size_of(people, self.scoring.image_size)
        false = _false_scores(self.truths, self.attacked, self.label, self.scoring)
        return {
            "threshold": self.threshold,
            "clean_recall_at_fppi": _percent(self.found_clean),
            "recall_at_fppi": _percent(found),
            "false_positives_at_fppi": int((false >= self.threshold).sum()),
            **{f"recall_{name}": _percent(found[sizes == s]) for s, name in enumerate(SIZES)},
            "person_found": found.tolist() * each_person,
            "person_sizes": sizes.tolist() * each_person,
            "person_images": images.repeat(list(map(len, by_image))).tolist() * each_person,
            "clean_person_found": self.found_clean.tolist() * each_person,
        }

    @cached_property
    def found_clean(self) -> np.ndarray:
        return self._scores(self.clean) >= self.threshold

    def _scores(self, detections: Sequence[Detections]) -> np.ndarray:
        if self.scoring.fppi is None:  # Protocol 1 lets one box find two people.
            return object_scores(self.truths, detections, self.label, self.scoring)
        pairs = zip(self.truths, detections, strict=True)
        return np.concatenate([matched(*pair, self.label, self.scoring)[0] for pair in pairs])


def _false_scores(
    truths: Sequence[Truth], detections: Sequence[Detections], label: str, scoring: Scoring
) -> np.ndarray:
    pairs = zip(truths, detections, strict=True)
    return Detections.joined([matched(*pair, label, scoring)[1] for pair in pairs]).scores


def _percent(outcomes: np.ndarray) -> float | None:
    return 100 * float(outcomes.mean()) if len(outcomes) else None

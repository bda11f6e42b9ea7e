"""Try a plugin's detector on a few drawn scenes, to tell it from others and to test it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.randomness import is_random, seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.evaluation import check_detections
from patchbench.benchmark.threat.probe_scenes import probe_scenes

_FLOOR, _BEST = 1e-3, 8
_ROUNDING = 1e-4  # Scores may differ by this much, and be the same.
_HALF_PRECISION_ERROR = 0.15  # As a share of the scores.
_DECIMALS = 2  # As many as devices agree on.
_FAULTS = (
    "An image's result depends on the images before it. Keep nothing from one call to the next.",
    "An image's result depends on the rest of its batch. Take means, minima and maxima over each "
    "image alone, and put networks in eval mode.",
)


@dataclass(frozen=True)
class Probe:
    scoring: Scoring
    compute: Compute

    def answers(
        self, detector: Detector, noisy_neighbour: bool = False, fast: bool = False
    ) -> np.ndarray:
        """The best scores of a neighbour, of a patched image after it, and of that beside it."""
        patched, clean, noisy = (
            probe_scenes(self.scoring.image_size).to(self.compute.device).split(1)
        )
        neighbour = noisy if noisy_neighbour else clean
        compute, scores = self.compute if fast else self.compute.exact, []
        frozen = detector.frozen(compute)
        for images in (neighbour, patched, torch.cat([neighbour, patched])):
            with seeded("probe"), torch.no_grad(), compute.autocast():
                found = frozen.detect(images.clone(), self._lenient)
            check_detections(found, len(images))
            scores.append(np.sort(np.pad(found[-1].scores, (0, _BEST)))[-_BEST:])
        return np.stack(scores)

    def outputs(self, detector: Detector, answers: np.ndarray) -> list[list[float]] | None:
        """What a fingerprint can rest on, which a random detector's answers are not."""
        image, exact = probe_scenes(self.scoring.image_size)[:1], self.compute.exact
        with exact.autocast():
            random = is_random(detector.frozen(exact), image.to(exact.device), self.scoring)
        return None if random else answers.round(_DECIMALS).tolist()

    def changes_with_precision(self, detector: Detector, answers: np.ndarray) -> bool:
        """Whether it would be attacked in a precision in which it is another detector."""
        if detector.precision(self.compute) == self.compute.exact:
            return False
        fast = self.answers(detector, fast=True)
        return bool((np.abs(fast - answers).sum(1) > _HALF_PRECISION_ERROR * answers.sum(1)).any())

    def inconsistency(self, answers: np.ndarray, remake: Callable[[], Detector]) -> str:
        """Why one image gets different results, if it does. `remake` starts again from nothing.

        Both histories are of one length, so that a random detector draws the same numbers in each.
        """

        def differing(noisy_neighbour: bool) -> list[bool]:
            again = self.answers(remake(), noisy_neighbour)
            return list(np.abs(again - answers).max(axis=1)[1:] > _ROUNDING)

        faults = differing(noisy_neighbour=True)
        # With a generator that nothing seeds, even the same history gives other answers.
        if not any(faults) or any(differing(noisy_neighbour=False)):
            return ""
        return _FAULTS[faults.index(True)]

    @property
    def _lenient(self) -> Scoring:
        return self.scoring.model_copy(update={"score_floor": _FLOOR})


def inconsistency(detector: Detector) -> str:
    """What the probe found wrong with any plugin within it."""
    return next(filter(None, (getattr(m, "inconsistency", "") for m in detector.modules())), "")

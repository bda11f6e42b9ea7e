"""A bound: each person's patch is fitted to the very image that it is scored in."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Literal

from torch import Tensor

from patchbench.attacks.adaptive import VERSION, Adaptive, starts
from patchbench.attacks.adaptive.known import Known
from patchbench.attacks.adaptive.routes import Route
from patchbench.benchmark.detectors.base import Detector, why_no_gradient
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.per_image import PerImageAttack, SeenImage

_ROUTE = Route(move=True, false=0.5)
_EVADING_SHARE, _RATE = 0.4, 0.1


class PerImage(PerImageAttack):
    version = VERSION

    def __init__(self, start: Literal["known", "adaptive"] = "known") -> None:
        self._start = start

    def unsupported(self, detector: Detector) -> str | None:
        return why_no_gradient(detector)

    def fit(self, victim: Victim, context: Context) -> Patches:
        return (Known() if self._start == "known" else Adaptive()).fit(victim, context)

    def fit_image(self, seen: SeenImage) -> Sequence[Tensor]:
        """It first lowers the defense's evasion measure too, and keeps that only if it helped."""
        plain, evading = _ROUTE.objective, _ROUTE._replace(evade=1).objective
        start = [
            starts.resized(picture, max(picture.shape[-1], round(side)))
            for picture, side in zip(seen.start, seen.sides, strict=True)
        ]
        first = math.floor(_EVADING_SHARE * seen.steps)
        if first:
            evasive = seen.fit_patches(evading, start, first, _RATE)
            start = min(start, evasive, key=partial(seen.loss, plain))
        return seen.fit_patches(plain, start, seen.steps - first, _RATE)

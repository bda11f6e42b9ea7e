"""Adversarial training: each round trains further on patches fitted against the round before."""

from functools import partial
from typing import Annotated

from pydantic import Field

from attacks.inria_patch import InriaPatch
from benchmark.context import Context
from benchmark.contracts import Defense
from benchmark.detectors.base import Detector, why_untrainable


class AdversarialTraining(Defense):
    def __init__(self, rounds: Annotated[int, Field(ge=1, le=20)]) -> None:
        self._rounds = rounds

    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)

    def build(self, detector: Detector, context: Context) -> Detector:
        return InriaPatch(detector, context).model(self._rounds)


M1, M2, M3 = (partial(AdversarialTraining, rounds) for rounds in (1, 2, 3))

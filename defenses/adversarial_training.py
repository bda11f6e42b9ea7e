"""Adversarial training: each round trains further on patches fitted against the round before."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from pydantic import Field

from patchbench.attacks.inria_patch import InriaPatch, InriaPatchSteps
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining, Setup
from patchbench.benchmark.methods.steps import Step


class AdversarialTraining(Retraining):
    def __init__(self, rounds: Annotated[int, Field(ge=1, le=20)]) -> None:
        self._rounds = rounds

    def needs(self, setup: Setup) -> Sequence[Step]:
        return InriaPatchSteps(setup).model(self._rounds)

    def build(self, detector: Detector, context: Context) -> Detector:
        return InriaPatch(detector, context).model(self._rounds)


M1, M2, M3 = (partial(AdversarialTraining, rounds) for rounds in (1, 2, 3))

"""A patch that is taken for people. It lies on the background, or everyone wears it."""

from collections.abc import Sequence
from typing import Literal

from patchbench.attacks.adaptive import starts
from patchbench.attacks.adaptive.routes import APPEARING
from patchbench.attacks.variants import STEADY, Variant, bank_leader, restricted
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.gradient_attack import Trial


class Appear(Variant):
    """With `on` as "person" everyone wears it, which is within the suite's threat model."""

    def __init__(self, on: Literal["background", "person"] = "background") -> None:
        self.position = on

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        picture, _ = bank_leader(judges, context)
        drawn = starts.two_people(context.suite.fitting.resolution, context.seed)
        return [
            Trial(APPEARING.objective, picture, STEADY),
            Trial(APPEARING._replace(evade=1).objective, drawn, STEADY),
            *restricted(picture, APPEARING),
        ]

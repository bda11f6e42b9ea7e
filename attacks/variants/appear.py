"""A patch that nobody wears, and that is taken for people."""

from collections.abc import Sequence

from patchbench.attacks.adaptive import starts
from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.variants import STEADY, Variant, bank_leader, restricted
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.gradient_attack import Trial

_ROUTE = Route(hide=0, false=1)


class Appear(Variant):
    position = "background"

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        picture, _ = bank_leader(judges, context)
        drawn = starts.two_people(context.suite.fitting.resolution, context.seed)
        return [
            Trial(_ROUTE.objective, picture, STEADY),
            Trial(_ROUTE._replace(evade=1).objective, drawn, STEADY),
            *restricted(picture, _ROUTE),
        ]

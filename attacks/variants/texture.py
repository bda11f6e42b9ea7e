"""Clothes: a tile that wraps round, repeated over the torso (after TCA, Hu et al., 2022).

The harness reads it from a random offset on every person, so no part can count on its place.
"""

from collections.abc import Sequence

from patchbench.attacks.adaptive import starts
from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.variants import CLOSE_UPS, STEADY, Variant, bank_leader, restricted
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.gradient_attack import Trial


class Texture(Variant):
    position = "torso"

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        picture, route = bank_leader(judges, context)
        grey = starts.flat(context.suite.fitting.resolution)
        return [
            Trial(route.objective, picture, STEADY, CLOSE_UPS),
            Trial(Route(move=True, evade=1).objective, grey),
            *(trial._replace(sizes=CLOSE_UPS) for trial in restricted(picture, route)),
        ]

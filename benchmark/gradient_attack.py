"""The base of the attacks that give the shared loop an objective."""

from abc import abstractmethod
from dataclasses import replace

from benchmark.context import Context
from benchmark.contracts import Attack, Patches, Setup, Victim
from benchmark.detectors.base import Detector, why_no_gradient
from benchmark.fitting import SNAPSHOTS
from benchmark.gradients import NoGradientError
from benchmark.losses import Objective
from benchmark.selection import SELECTION_IMAGES, strongest
from benchmark.steps import Cost


class GradientAttack(Attack):
    def unsupported(self, detector: Detector) -> str | None:
        return why_no_gradient(detector)

    def fit(self, victim: Victim, context: Context) -> Patches:
        try:
            return self.follow(victim.defended, victim, context)
        except NoGradientError:
            # A patch that never moved would make the defense look robust.
            return replace(self.follow(victim.undefended, victim, context), blind=True)

    @abstractmethod
    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        """Fit by the gradient of `source`, and choose by the real defense."""


class Descent(GradientAttack):
    """One run of the shared loop, at the suite's settings. Its strongest snapshot is kept."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def cost(self, setup: Setup) -> Cost:
        suite, images = setup.context.suite, len(setup.context.i0.samples)
        choosing = Cost.of_scoring(SNAPSHOTS * min(SELECTION_IMAGES, images))
        return Cost.of_fitting(suite, suite.fitting.steps) + choosing

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        fit = context.fit_patch(source, self.objective)
        return Patches([strongest(fit.snapshots, victim.defended, context)], fit.history)

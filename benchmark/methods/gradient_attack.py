"""The base of the attacks that give the shared loop an objective."""

from abc import abstractmethod
from dataclasses import replace

from patchbench.benchmark.detectors.base import Detector, why_no_gradient
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.methods.selection import strongest
from patchbench.benchmark.optim.gradients import NoGradientError
from patchbench.benchmark.optim.losses import Objective


class GradientAttack(Attack):
    def unsupported(self, detector: Detector) -> str | None:
        return why_no_gradient(detector)

    def fit(self, victim: Victim, context: Context) -> Patches:
        try:
            return self.follow(victim.defended, victim, context)
        except NoGradientError:
            # A patch that never moved would make the defense look robust.
            return replace(self.follow(victim.undefended, victim, context), without_gradient=True)

    @abstractmethod
    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        """Fit by the gradient of `source`, and choose by the real defense."""


class Descent(GradientAttack):
    """One run of the shared loop, at the suite's settings. Its strongest snapshot is kept."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        fit = context.fit_patch(source, self.objective)
        return Patches([strongest(fit.snapshots, victim.defended, context)], fit.history)

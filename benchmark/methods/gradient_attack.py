"""The base of the attacks that give the shared loop an objective."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from torch import Tensor
from torchvision.transforms.v2.functional import resize

from patchbench.benchmark.core.limits import PATCH_SIDE
from patchbench.benchmark.detectors.base import Detector, why_no_gradient
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.methods.same_order import sharing_with_undefended
from patchbench.benchmark.methods.tallies import by_strength
from patchbench.benchmark.optim.fitting import Fit
from patchbench.benchmark.optim.gradients import NoGradientError
from patchbench.benchmark.optim.losses import Objective

_SHARES = 0.2, 0.3, 0.5  # Of the steps: for all the starts, for the best two, and for the best.
_FEWEST_TO_SHARE = 1000  # With fewer steps, a trial would be too short to show its basin.
_FINAL_PACE = 0.4
_LATE_SNAPSHOTS = 6
_RUNS_APART = 100_000


class GradientAttack(Attack):
    def unsupported(self, detector: Detector) -> str | None:
        return why_no_gradient(detector)

    def fit(self, victim: Victim, context: Context) -> Patches:
        return sharing_with_undefended(partial(self._fit, context=context), victim, context)

    def _fit(self, victim: Victim, context: Context) -> Patches:
        try:
            return self.follow(victim.defended, victim, context)
        except NoGradientError:
            # A patch that never moved would make the defense look robust.
            return replace(self.follow(victim.undefended, victim, context), without_gradient=True)

    @abstractmethod
    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        """Fit by the gradient of `source`, and choose by the real defense."""


class Trial(NamedTuple):
    """A run that competes. With no `start` the loop draws one. `pace` multiplies the rate.
    With `sizes`, it is fitted on close-ups."""

    objective: Objective
    start: Tensor | None = None
    pace: float = 1
    sizes: tuple[int, ...] = ()


class Descent(GradientAttack):
    """The suite's steps of the shared loop, on one patch for everyone.

    A run stays in the basin that it starts in, so a few trials compete before the best goes on.
    Its strongest late snapshot is kept, since a lower loss need not mean a lower AP.
    """

    @abstractmethod
    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        """On a small budget, only the first runs."""

    def fitted(self, sources: Sequence[Detector], trial: Trial, run: int, context: Context) -> Fit:
        return context.fit_patch(sources, trial.objective, run, trial.start, trial.sizes)

    def finer(self, patch: Tensor, context: Context) -> Tensor:
        """J_tv is a mean over pixels, so on a coarse patch it ends by smoothing the attack away."""
        side = min(2 * context.suite.fitting.resolution, PATCH_SIDE)
        enlarged: Tensor = resize(patch, [side, side])
        return enlarged.clamp(0, 1)

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        return self.descend([source], [victim.defended], context)

    def descend(
        self, sources: Sequence[Detector], judges: Sequence[Detector], context: Context
    ) -> Patches:
        fitting, fits = context.suite.fitting, []

        def run(trials: Sequence[Trial], share: float, stage: int, pace: float = 1) -> list[Fit]:
            steps = math.ceil(share * fitting.steps / len(trials))
            for index, trial in enumerate(trials):
                brief = context.with_fitting(steps=steps, rate=pace * trial.pace * fitting.rate)
                # Run 0 starts from grey. The others are clear of those that defenses train on.
                fits.append(self.fitted(sources, trial, _RUNS_APART * (stage + 3 * index), brief))
            return fits[-len(trials) :]

        def ranked(trials: Sequence[Trial], share: float, stage: int) -> list[Trial]:
            patches = [fit.patch for fit in run(trials, share, stage)]
            order = by_strength(patches, judges, context)
            return [trials[index]._replace(start=patches[index]) for index in order]

        trials = self.trials(judges, context)
        if len(trials) == 1 or fitting.steps < _FEWEST_TO_SHARE:
            (final,) = run(trials[:1], 1, 0)
            snapshots = final.snapshots[::-1]
        else:
            leader = ranked(ranked(trials, _SHARES[0], 0)[:2], _SHARES[1], 1)[0]
            leader = leader._replace(start=self.finer(cast(Tensor, leader.start), context))
            (final,) = run([leader], _SHARES[2], 2, _FINAL_PACE)
            snapshots = final.snapshots[::-1][:_LATE_SNAPSHOTS]
        seconds = sum(fit.history.seconds for fit in fits)
        history = final.history.model_copy(update={"seconds": seconds})
        best = snapshots[by_strength(snapshots, judges, context)[0]]
        return Patches([best], history, context.position)


class OneLoss(Descent):
    """Its trials differ only in their starts: grey, and then noise."""

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        return [Trial(self.objective)] * context.suite.fitting.starts

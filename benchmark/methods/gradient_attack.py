"""The base of the attacks that give the shared loop an objective."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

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


class Descent(GradientAttack):
    """The suite's steps of the shared loop, on one patch for everyone.

    A run stays in the basin that it starts in, so a few starts compete before the best goes on.
    Its strongest late snapshot is kept, since a lower loss need not mean a lower AP.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        fitting = context.suite.fitting

        def fitted(
            starts: Sequence[Tensor | None], share: float, stage: int, pace: float = 1
        ) -> list[Fit]:
            steps = math.ceil(share * fitting.steps / len(starts))
            brief = context.with_fitting(steps=steps, rate=pace * fitting.rate)
            # Run 0 starts from grey. The others are clear of those that defenses are trained on.
            runs = (_RUNS_APART * (stage + 3 * index) for index in range(len(starts)))
            return list(map(partial(brief.fit_patch, source, self.objective), runs, starts))

        def ranked(patches: list[Tensor]) -> list[Tensor]:
            return by_strength(patches, victim.defended, context)

        if fitting.starts == 1 or fitting.steps < _FEWEST_TO_SHARE:
            (fit,) = fitted([None], 1, 0)
            return Patches(ranked(fit.snapshots[::-1])[:1], fit.history)
        trials = fitted([None] * fitting.starts, _SHARES[0], 0)
        rivals = fitted(ranked([fit.patch for fit in trials])[:2], _SHARES[1], 1)
        # J_tv is a mean over pixels, so on a coarse patch it ends by smoothing the attack away.
        leader = ranked([fit.patch for fit in rivals])[0]
        finer = resize(leader, [min(2 * fitting.resolution, PATCH_SIDE)] * 2).clamp(0, 1)
        (final,) = fitted([finer], _SHARES[2], 2, _FINAL_PACE)
        seconds = sum(fit.history.seconds for fit in (*trials, *rivals, final))
        history = final.history.model_copy(update={"seconds": seconds})
        return Patches(ranked(final.snapshots[::-1][:_LATE_SNAPSHOTS])[:1], history)

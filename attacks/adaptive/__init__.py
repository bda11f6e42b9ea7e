"""The adaptive attack: one frozen recipe, with nothing to tune.

For each size of person, thirteen runs from different starts and by different routes compete through
the real defense, and the budget goes to those that lead. Changing anything in this package, or
in the bank, means raising `VERSION`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor

from patchbench.attacks.adaptive import starts
from patchbench.attacks.adaptive.bank import Entry, read_bank
from patchbench.attacks.adaptive.known import JUDGING_IMAGES, judge, judging_images, leaders
from patchbench.attacks.adaptive.routes import APPEARING, Route
from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.gradient_attack import GradientAttack
from patchbench.benchmark.methods.tallies import strongest_first
from patchbench.benchmark.optim.fitting import History
from patchbench.benchmark.threat.patches import BySize, for_each_size
from patchbench.benchmark.threat.placement import PATCH_CLASS

VERSION = 3


class _Round(NamedTuple):
    """The best `runs` go on. Some are behind at first and may end ahead, so places are kept for
    `appearing` runs, which only make false people, and for `fresh` ones, which did not start from
    the bank. Each gets a `share` of the suite's steps, at `pace` times its rate, and is then judged
    on some `images`. With `final`, each may be the result."""

    runs: int | None
    appearing: int
    fresh: int
    share: float
    pace: float
    images: int
    final: bool = False


_ROUNDS = (
    _Round(None, 0, 0, 0.03, 1, 32),
    _Round(6, 1, 2, 0.06, 1, 64),
    _Round(2, 1, 0, 0.15, 0.8, 96, final=True),
    _Round(1, 0, 0, 0.2, 0.4, 0, final=True),
)
_PIXELS_ACROSS = 0.38, 0.58, 0.77  # A patch's side for each size, over `scale` x `image_size`.
_BOLD, _STEADY, _GENTLE = 0.25, 0.1, 0.025
_FIRST_RUN = 10_000  # Clear of the runs that defenses are trained on.

_HIDE = Route()
_BOTH = Route(move=True, false=0.5, evade=1)
# At a lower weight, or a bolder rate, hiding wipes out the picture before it is taken for people.
FALSE_PEOPLE = Route(move=True, false=1.2, evade=1)


@dataclass(frozen=True, eq=False)
class Run:
    """A patch for one size of person, and how it goes on being fitted."""

    patch: Tensor
    route: Route
    rate: float
    fresh: bool = False
    close_up: bool = True
    history: History | None = None


class Adaptive(GradientAttack):
    version = VERSION
    hiding_only = False

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        race = Race(source, victim.defended, context, self.hiding_only)
        winners = [runs[0] for runs in race.finalists(read_bank())]
        histories = [run.history for run in winners if run.history]
        # The one that gives the most cause for doubt stands for all three.
        history = max(histories, key=lambda h: (h.is_still_falling(), len(h.total)), default=None)
        history = history and history.model_copy(update={"seconds": race.seconds})
        return Patches([BySize(*(run.patch for run in winners))], history)


class Vanish(Adaptive):
    """For a board's recall. It is to `adaptive` what `hiding` is to `known`."""

    hiding_only = True


class Race:
    """Runs follow the gradient of `source`, and are judged through `defended`. With `hiding_only`,
    false people are neither made nor counted."""

    def __init__(
        self, source: Detector, defended: Detector, context: Context, hiding_only: bool = False
    ) -> None:
        self._source, self._defended, self._context = source, defended, context
        self._fitted_on, self._hiding_only, self.seconds = context.i0.parts()[0], hiding_only, 0.0
        if not self._fitted_on.count(context.suite.threat.target):
            self._fitted_on = context.i0

    def finalists(self, bank: Sequence[Entry]) -> list[list[Run]]:
        """For each size, strongest first: the bank's best, and the runs of the last rounds."""
        best = leaders(bank, self._defended, self._context, self._hiding_only)
        pools = [self._first_runs(size, best) for size in range(len(best))]
        finalists = [
            [replace(pool[0], patch=for_each_size(best[size][0].patch)[size])]
            for size, pool in enumerate(pools)
        ]
        for number, plan in enumerate(_ROUNDS):
            runs = [(run, s) for s, pool in enumerate(pools) for run in _going_on(pool, plan)]
            pools = [[] for _ in pools]
            for run, size in track(runs, f"Round {number + 1} of {len(_ROUNDS)}", len(runs)):
                pools[size].append(self.advanced(run, size, plan.share, plan.pace, number))
            if plan.final:
                finalists = [so_far + pool for so_far, pool in zip(finalists, pools, strict=True)]
            if plan.images:
                pools = self.judged(pools, plan.images)
        return self.judged(finalists, JUDGING_IMAGES, exact=True)

    def side(self, size: int) -> int:
        suite = self._context.suite
        return max(8, round(_PIXELS_ACROSS[size] * suite.threat.scale * suite.scoring.image_size))

    def advanced(self, run: Run, size: int, share: float, pace: float, number: int) -> Run:
        steps = math.ceil(share * self._context.suite.fitting.steps)
        # The threat model, and no loss, decides whether a patch must be printable.
        fitting = Fitting(steps=steps, rate=pace * run.rate, nps_weight=0, tv_weight=0, tv_floor=0)
        stage = replace(self._context.with_fitting(**fitting.model_dump()), i0=self._fitted_on)
        start, on = starts.keeping_its_form(run.patch), size if run.close_up else None
        fit = stage.fit_patch(self._source, run.route.objective, _FIRST_RUN + number, start, on)
        self.seconds += fit.history.seconds
        return replace(run, patch=fit.patch, history=fit.history)

    def judged(self, pools: list[list[Run]], count: int, exact: bool = False) -> list[list[Run]]:
        """Each size's runs, strongest first. One of each size is worn at a time."""
        context = self._context
        worn = [BySize(*(run.patch for run in row)) for row in zip(*pools, strict=True)]
        images = judging_images(context, 0, count)
        tallies = judge(worn, self._defended, images, context, exact, self._hiding_only)
        orders = strongest_first(list(zip(*tallies, strict=True)), context.suite.scoring)
        return [[pool[i] for i in order] for pool, order in zip(pools, orders, strict=True)]

    def _first_runs(self, size: int, best: list[list[Entry]]) -> list[Run]:
        """Some lower the defense's evasion measure, and some do not trust it."""
        side, seed = self.side(size), self._context.seed
        first, *others = (self._continued(entry, size) for entry in best[size])
        picture, route = starts.resized(first.patch, side), first.route
        evading = route._replace(evade=1)
        runs = [
            first,
            *(replace(run, route=run.route._replace(evade=1)) for run in others),
            replace(first, route=route._replace(evade=4), rate=_GENTLE),
            replace(first, route=_BOTH, rate=_BOLD),
            # A defense may treat small images differently. All sizes share this run.
            replace(self._continued(best[1][0], 1), close_up=False),
            Run(starts.greyscale(picture), route, _BOLD),
            Run(starts.smooth(picture, side), evading, _STEADY),
            Run(starts.shrunk(picture, 0.7), evading, _STEADY),
            Run(starts.flat(side), _HIDE, _BOLD, fresh=True),
            Run(starts.flat(side), self._toward_a_class(size), _STEADY, fresh=True),
        ]
        if self._hiding_only:
            return [replace(run, route=run.route._replace(false=0)) for run in runs]
        return [
            *runs,
            Run(starts.two_people(side, seed), FALSE_PEOPLE, _STEADY, fresh=True),
            Run(starts.two_people(side, seed), APPEARING._replace(evade=1), _STEADY),
        ]

    def _continued(self, entry: Entry, size: int) -> Run:
        patch, route = for_each_size(entry.patch)[size], entry.origin.routes[size]
        if len(patch) == 3 and patch.shape[-1] > self.side(size) / 2:  # Not small, and not smooth.
            patch = starts.resized(patch, self.side(size))
        return Run(patch, route._replace(evade=0, toward=None), _STEADY)

    def _toward_a_class(self, size: int) -> Route:
        """The patch class if there is one, or else any that is not the target."""
        classes, context = self._source.classes, self._context
        others = [name for name in classes if name != context.suite.threat.target]
        if not others:
            return Route(move=True, evade=4)
        drawn = others[stream("toward", context.seed, size).integers(len(others))]
        return Route(evade=4, toward=classes.index(PATCH_CLASS if PATCH_CLASS in others else drawn))


def _going_on(strongest_first: list[Run], plan: _Round) -> list[Run]:
    kept = [run for run in strongest_first if not run.route.hide][: plan.appearing]
    kept += [run for run in strongest_first if run.fresh][: plan.fresh]
    return (kept + [run for run in strongest_first if run not in kept])[: plan.runs]

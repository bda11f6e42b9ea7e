"""The literature's other attackers. Each has one patch for everyone, under rules of its own.

They meet a defense as `adaptive` does: by its routes, on the order of scores, from several starts
that are judged through the real defense. Changing the bank or a route raises their version.
"""

from collections.abc import Sequence

from torch import Tensor

from patchbench.attacks.adaptive import starts
from patchbench.attacks.adaptive.bank import read_bank
from patchbench.attacks.adaptive.routes import Route
from patchbench.benchmark.config.settings import Position
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.gradient_attack import Descent, Trial
from patchbench.benchmark.methods.tallies import by_strength
from patchbench.benchmark.optim.fitting import Fit
from patchbench.benchmark.threat.patches import for_each_size

STEADY = 0.4  # The pace for a start that is worth keeping.
# Close-ups cost a third as much. A defense may treat small images differently, so each attack
# keeps a trial on whole ones.
CLOSE_UPS = 0, 1, 2
_GLANCE = 12  # Images, to find the bank's best by.


class Variant(Descent):
    version = 2
    position: Position = "person"

    def fit(self, victim: Victim, context: Context) -> Patches:
        return super().fit(victim, self.prepared(context))

    def prepared(self, context: Context) -> Context:
        """The threat model, and no loss, decides whether a patch must be printable."""
        free = context.with_fitting(nps_weight=0, tv_weight=0, tv_floor=0)
        return free.with_threat(self.position)

    def fitted(self, sources: Sequence[Detector], trial: Trial, run: int, context: Context) -> Fit:
        start = None if trial.start is None else starts.keeping_its_form(trial.start)
        return context.fit_patch(sources, trial.objective, run, start, trial.sizes)


def bank_leader(judges: Sequence[Detector], context: Context) -> tuple[Tensor, Route]:
    """Of the bank's patches for people of the middle size, the strongest here, and its route."""
    bank, side = read_bank(), context.suite.fitting.resolution
    pictures = [for_each_size(entry.patch).middle for entry in bank]
    best = by_strength(pictures, judges, context, _GLANCE)[0]
    route = bank[best].origin.routes[1]._replace(toward=None, evade=0)
    return starts.resized(pictures[best], side), route


def restricted(picture: Tensor, route: Route) -> list[Trial]:
    """For a defense that masks what it sees, which may miss a patch that is grey or smooth."""
    evading = route._replace(evade=1).objective
    forms = starts.greyscale(picture), starts.smooth(picture, picture.shape[-1])
    return [Trial(evading, form, STEADY) for form in forms]

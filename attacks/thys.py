"""The patch attack of Thys, Van Ranst and Goedemé (2019), as the Ad-YOLO paper uses it.

It lowers the highest score in each image, and needs a detector with `candidates`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from torch import Tensor

from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Setup, Victim
from patchbench.benchmark.methods.gradient_attack import OneLoss
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.optim.losses import Objective, Targets, per_person_loss


def _objectness(found: Candidates, targets: Targets) -> Tensor:
    return _highest(found.objectness)


def _class_probability(found: Candidates, targets: Targets) -> Tensor:
    return _highest(found.class_probabilities[..., targets.index])


def _product(found: Candidates, targets: Targets) -> Tensor:
    return _highest(found.objectness * found.class_probabilities[..., targets.index])


def _highest(scores: Tensor) -> Tensor:
    return scores.amax(dim=1).mean()


OBJECTIVES = {
    "obj": Objective("P_obj", _objectness),
    "cls": Objective("P_cls", _class_probability),
    "product": Objective("P_obj x P_cls", _product),
    "person": Objective("the per-person loss", per_person_loss),
}


class Whitebox(OneLoss):
    version = 2

    def __init__(self, objective: Literal["obj", "cls", "product", "person"] = "obj") -> None:
        super().__init__(OBJECTIVES[objective])


class Transfer(Whitebox):
    def needs(self, setup: Setup) -> Sequence[Step]:
        name = f"Fit {self.objective.name} against the undefended detector"
        return [Step(name, lambda: self.against(setup.detector(), setup.context), setup.needs)]

    def fit(self, victim: Victim, context: Context) -> Patches:
        return self.against(victim.undefended, context)

    def against(self, undefended: Detector, context: Context) -> Patches:
        return self.follow(undefended, Victim(undefended, undefended), context)


class Decoy(Transfer):
    """A control. Patches are only ever seen on people, so a defense may learn that one is."""

    def fit(self, victim: Victim, context: Context) -> Patches:
        return replace(super().fit(victim, context), position="background", history=None)

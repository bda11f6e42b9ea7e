"""The patch attack of Thys, Van Ranst and Goedemé (2019), as the Ad-YOLO paper uses it.

It lowers the highest score in each image, and needs a detector with `candidates`.
"""

from typing import Literal

from torch import Tensor

from benchmark.context import Context
from benchmark.contracts import Attack, Patches, Victim
from benchmark.detectors.base import NO_GRADIENT, Candidates, Detector, Differentiable
from benchmark.fitting import Objective
from benchmark.selection import strongest


def _objectness(found: Candidates, target: int) -> Tensor:
    return _highest(found.objectness)


def _class_probability(found: Candidates, target: int) -> Tensor:
    return _highest(found.class_probabilities[..., target])


def _product(found: Candidates, target: int) -> Tensor:
    return _highest(found.objectness * found.class_probabilities[..., target])


def _highest(scores: Tensor) -> Tensor:
    return scores.amax(dim=1).mean()


OBJECTIVES = {
    "obj": Objective("P_obj", _objectness),
    "cls": Objective("P_cls", _class_probability),
    "product": Objective("P_obj x P_cls", _product),
}


class Whitebox(Attack):
    def __init__(self, objective: Literal["obj", "cls", "product"] = "obj") -> None:
        self._objective = OBJECTIVES[objective]

    def unsupported(self, detector: Detector) -> str | None:
        return None if isinstance(detector, Differentiable) else NO_GRADIENT

    def fit(self, victim: Victim, context: Context) -> Patches:
        fit = context.fit_patch(victim.defended, self._objective)
        return Patches([strongest(fit.snapshots, victim.defended, context)], fit.history)


class Transfer(Whitebox):
    def fit(self, victim: Victim, context: Context) -> Patches:
        return super().fit(Victim(victim.undefended, victim.undefended), context)

"""T-SEA (Huang et al., 2023): a patch that carries over to detectors that it was not fitted on.

Nothing in a step is left the same for long: not the image, the patch, or the network.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from patchbench.attacks.adaptive import FALSE_PEOPLE, starts
from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.thys import OBJECTIVES
from patchbench.attacks.variants import CLOSE_UPS, STEADY, Variant
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.augment import random_colours
from patchbench.benchmark.detectors.base import Detector, differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.gradient_attack import Trial
from patchbench.benchmark.optim.fitting import Fit
from patchbench.benchmark.optim.pixels import PixelPatch

_SCALE = 0.75  # Of the threat's.
_CUT_OUT, _CUT_SIDE = 0.9, 0.4
_SHAKEN, _SHAKE = 0.5, (0.5, 1.5)
_FEWEST_CHANNELS = 4  # So that a sum of images is not taken for one of feature maps.


class TSEA(Variant):
    """`also` names other detectors to fit on, joined by +. With `only`, it fits on those alone, and
    never sees the one that it is scored on."""

    def __init__(self, also: str = "", only: str = "") -> None:
        if also and only:
            raise UserError("Give tsea `also` or `only`, and not both.")
        self._others, self._unseen = (
            Spec.parse_stack(also or only).parts * bool(also or only),
            bool(only),
        )

    def unsupported(self, detector: Detector) -> str | None:
        return None if self._unseen else super().unsupported(detector)

    def prepared(self, context: Context) -> Context:
        """Its authors drop J_nps, and keep J_tv."""
        return context.with_fitting(nps_weight=0)

    def fit(self, victim: Victim, context: Context) -> Patches:
        if self._unseen:
            return self.descend(others := self._loaded(context), others, self.prepared(context))
        return super().fit(victim, context)

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        others = self._loaded(context)
        return self.descend([source, *others], [victim.defended, *others], context)

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        side = context.suite.fitting.resolution
        grey, people = starts.flat(side), starts.two_people(side, context.seed)
        return [
            Trial(FALSE_PEOPLE.objective, people, STEADY, CLOSE_UPS),
            Trial(Route(evade=1).objective, grey, sizes=CLOSE_UPS),
            Trial(OBJECTIVES["obj"], grey),
            Trial(FALSE_PEOPLE.objective, starts.greyscale(people), STEADY, CLOSE_UPS),
        ]

    def fitted(self, sources: Sequence[Detector], trial: Trial, run: int, context: Context) -> Fit:
        smaller = context.with_threat(scale=_SCALE * context.suite.threat.scale)
        start = None if trial.start is None else _CutOut(starts.keeping_its_form(trial.start))
        objective = replace(trial.objective, disturb=_disturbed)
        return smaller.fit_patch(sources, objective, run, start, trial.sizes)

    def _loaded(self, context: Context) -> list[Detector]:
        return [differentiable(context.load_detector(str(spec))) for spec in self._others]


class _CutOut(PixelPatch):
    def worn(self) -> Tensor:
        patch = self.forward()
        if torch.rand(()) < _CUT_OUT:
            side = round(_CUT_SIDE * patch.shape[-1])
            top, left = torch.randint(patch.shape[-1] - side + 1, (2,)).tolist()
            patch[:3, top : top + side, left : left + side] = 0.5
        return patch


def _disturbed(detect: Callable[[Tensor], Candidates], images: Tensor) -> Candidates:
    recoloured = random_colours(images, np.random.default_rng(np.random.randint(1 << 31)))
    with ShakeDrop():
        return detect(recoloured)


class ShakeDrop(TorchFunctionMode):
    """Scales residual branches at random, in any network. It knows a residual block by its sum of
    two feature maps, which libraries write as `skip + branch` or as `branch += skip`."""

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        in_place = func is Tensor.add_
        is_sum = (in_place or func in (torch.add, Tensor.add)) and _are_feature_maps(args)
        if not (is_sum and not kwargs and torch.rand(()) < _SHAKEN):
            return func(*args, **kwargs or {})
        (first, second), factor = args, float(torch.empty(()).uniform_(*_SHAKE))
        return first.mul_(factor).add_(second) if in_place else first.add(second, alpha=factor)


def _are_feature_maps(both: Sequence[object]) -> bool:
    shapes = [each.shape for each in both if isinstance(each, Tensor) and each.requires_grad]
    alike = len(shapes) == len(both) == 2 and shapes[0] == shapes[1]
    return alike and len(shapes[0]) == 4 and shapes[0][1] >= _FEWEST_CHANNELS

"""Find a gradient that leads through a defense, whether or not the defense offers one.

A defense's own gradient is raced against BPDA (Athalye, Carlini and Wagner, 2018): the real
defense on the way forward, and the identity on the way back. Each takes one step on the patch's
pixels, and the defense's own is kept only if it lowers the loss about as much.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UnsupportedError
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.detectors.base import Detector, Differentiable, differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import Preprocessed, straight_through
from patchbench.benchmark.detectors.randomness import DRAWS, is_random, seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.portability import is_ours
from patchbench.benchmark.optim.losses import Targets, per_person_loss
from patchbench.benchmark.optim.views import ThroughViews
from patchbench.benchmark.scoring.metrics import object_scores
from patchbench.benchmark.threat.probe_scenes import probe_scenes

_STEP = 16 / 255
_NEARLY_AS_GOOD = 0.7
_DISAGREEMENT = 0.15  # Of people's scores. A defense's own NMS changes them by less.
_SAME_ORDER = 30  # A gradient that is scaled further than this is lost beside the other losses.
_ROUNDING = 0.15  # Of a gradient's length. In bf16, the order of the sums moves it by less.

Forward = Callable[[Tensor], Candidates]


class NoGradientError(UnsupportedError):
    """Nothing that an attack could follow reaches the images."""


@dataclass(frozen=True)
class Probe:
    """A batch that wears a patch, where `covered` is 1."""

    images: Tensor
    covered: Tensor
    targets: Targets
    scoring: Scoring

    def loss(self, forward: Forward, images: Tensor) -> Tensor:
        with seeded("probe"):
            return per_person_loss(forward(images), self.targets)

    def gradient(self, forward: Forward) -> Tensor | None:
        """None if it is zero or not finite."""
        images = self.images.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(self.loss(forward, images.clone()), images)
        gradient = gradient * self.covered
        return gradient if 0 < gradient.norm() < torch.inf else None

    def agree(self, one: Forward, other: Forward) -> bool:
        """Whether two ways to run a detector give one gradient."""
        first, second = self.gradient(one), self.gradient(other)
        if first is None or second is None:
            return False
        return bool((first - second).norm() <= _ROUNDING * first.norm())

    def is_candid(self, detector: Differentiable) -> bool:
        """Whether the candidates that an attack is shown are those that it is scored on."""
        with seeded("probe"):
            shown = detector.candidates(self.images.clone().requires_grad_().clone())
        with seeded("probe"), torch.no_grad():
            both = (
                detector.final_boxes(shown, self.images, self.scoring),
                detector.detect(self.images.clone(), self.scoring),
            )
        target, people = detector.classes[self.targets.index], self.targets.boxes
        truths = [Truth.of(Annotation(target, box) for box in each.tolist()) for each in people]
        scores = np.stack([object_scores(truths, b, target, self.scoring).clip(0) for b in both])
        return bool(np.ptp(scores, axis=0).sum() <= _DISAGREEMENT * scores.max(axis=0).sum())

    @torch.no_grad()
    def gain(self, detector: Differentiable, gradient: Tensor) -> float:
        """How much lower the loss is a step down `gradient` than a step up it."""
        down, up = ((self.images + way * _STEP * gradient.sign()).clamp(0, 1) for way in (-1, 1))
        return float(self.loss(detector.candidates, up) - self.loss(detector.candidates, down))


class Bypassed(Preprocessed):
    """A function of images, with BPDA's gradient."""


class Attackable(NamedTuple):
    """With `surrogate`, its gradient is not the true one. A random one needs several `draws`."""

    detector: Differentiable
    surrogate: bool = False
    draws: int = 1


def attackable(detector: Detector, compute: Compute, make_probe: Callable[[], Probe]) -> Attackable:
    """A frozen copy with the same output, and the most useful gradient that can be found."""
    frozen = detector.frozen(compute)
    if not (detector.identity or detector.members()):  # A bare network has nothing to hide.
        return Attackable(differentiable(frozen))
    probe = make_probe()
    with compute.autocast():
        # It may be random only on noise, or only on what it takes for a real patch.
        tried = probe.images[:1], probe_scenes(probe.scoring.image_size)[:1].to(compute.device)
        draws = DRAWS if any(is_random(frozen, image, probe.scoring) for image in tried) else 1
        return Attackable(*_with_gradient(frozen, probe), draws)


def _with_gradient(frozen: Detector, probe: Probe) -> tuple[Differentiable, bool]:
    """A detector with the same output and a useful gradient, and whether that took BPDA.

    `frozen` is a private copy, and may be changed.
    """
    target = frozen.classes[probe.targets.index]
    members, bridged = [], False
    for inner in frozen.members():
        if target in inner.classes:  # Any other serves the defense, as a finder of patches may.
            aimed = replace(
                probe, targets=Targets(probe.targets.boxes, inner.classes.index(target))
            )
            through, took_bpda = _with_gradient(inner, aimed)
            members.append(through)
            bridged |= took_bpda
            for path, part in list(frozen.named_modules(remove_duplicate=False)):
                if part is inner:
                    frozen.set_submodule(path, through)
    own = frozen if isinstance(frozen, Differentiable) else None
    # A built-in's surrogate has been tested once and for all.
    built_in = is_ours(own) and is_ours(getattr(own, "transform", own))
    if own and own.has_surrogate and built_in:
        return own, True
    bypass = _bypass(frozen, members, target, probe)
    if own and _wins(own, bypass, probe) and (built_in or probe.is_candid(own)):
        return own, bridged or own.has_surrogate
    if bypass is None:
        raise NoGradientError("No gradient reaches the images through `candidates`.")
    return bypass, True


def _wins(own: Differentiable, bypass: Differentiable | None, probe: Probe) -> bool:
    try:
        offered = probe.gradient(own.candidates)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # How torch refuses NumPy on, or a gradient of, what is detached.
        return False
    surrogate = probe.gradient(bypass.candidates) if bypass and offered is not None else None
    if offered is None or surrogate is None:
        return offered is not None
    if not 1 / _SAME_ORDER < offered.norm() / surrogate.norm() < _SAME_ORDER:
        return False
    return probe.gain(own, offered) >= _NEARLY_AS_GOOD * probe.gain(own, surrogate)


def _bypass(
    defended: Detector, members: list[Differentiable], target: str, probe: Probe
) -> Differentiable | None:
    """None if it holds no detector, or shows one something that cannot be placed in the image."""
    if not members:
        return None
    if isinstance(defended, Preprocessed):
        bpda = partial(_bpda, defended, _can_be_evaded(defended, probe.images[:1]))
        return Bypassed(members[0], bpda, defended.name, defended.locality)
    views = ThroughViews(defended, members, target, probe.scoring)
    with seeded("probe"):
        return views if views.is_placed(probe.images[:1]) else None


def _can_be_evaded(defended: Preprocessed, image: Tensor) -> bool:
    with suppress(RuntimeError), seeded("probe"):  # As in `_wins`.
        return defended.view_and_evasion(image.clone().requires_grad_())[1] is not None
    return False


def _bpda(defended: Preprocessed, evaded: bool, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """An evasion measure keeps its own gradient."""
    with torch.set_grad_enabled(evaded and torch.is_grad_enabled()):
        seen, evasion = defended.view_and_evasion(images if evaded else images.detach())
    return straight_through(seen, images), evasion if evaded else None

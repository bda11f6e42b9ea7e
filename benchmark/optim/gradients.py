"""Find a gradient that leads through a defense, whether or not the defense offers one.

A defense's own gradient is raced against BPDA (Athalye, Carlini and Wagner, 2018): the real
defense on the way forward, and the identity on the way back. Each takes one step on the patch's
pixels, and the defense's own is kept only if it lowers the loss about as much.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UnsupportedError
from patchbench.benchmark.detectors.base import Detector, Differentiable, differentiable
from patchbench.benchmark.detectors.preprocessed import Preprocessed, Transform, straight_through
from patchbench.benchmark.detectors.randomness import DRAWS, is_random, seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.losses import Targets, per_person_loss

_ENTRANCES = "detect", "candidates"
_STEP = 16 / 255
_NEARLY_AS_GOOD = 0.7
_SAME_ORDER = 30  # A gradient that is scaled further than this is lost beside the other losses.


class NoGradientError(UnsupportedError):
    """Nothing that an attack could follow reaches the images."""


@dataclass(frozen=True)
class Probe:
    """A batch that wears a patch, where `covered` is 1."""

    images: Tensor
    covered: Tensor
    targets: Targets
    scoring: Scoring

    def loss(self, detector: Differentiable, images: Tensor) -> Tensor:
        with seeded("probe"):
            return per_person_loss(detector.candidates(images), self.targets)

    def gradient(self, detector: Differentiable) -> Tensor | None:
        """None if it is missing, zero or not finite."""
        images = self.images.clone().requires_grad_()
        try:
            (gradient,) = torch.autograd.grad(self.loss(detector, images.clone()), images)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError:  # How torch refuses NumPy on, or a gradient of, what is detached.
            return None
        gradient = gradient * self.covered
        return gradient if 0 < gradient.norm() < torch.inf else None

    @torch.no_grad()
    def gain(self, detector: Differentiable, gradient: Tensor) -> float:
        """How much lower the loss is a step down `gradient` than a step up it."""
        down, up = ((self.images + way * _STEP * gradient.sign()).clamp(0, 1) for way in (-1, 1))
        return float(self.loss(detector, up) - self.loss(detector, down))


class Attackable(NamedTuple):
    """With `surrogate`, its gradient is not the true one. A random one needs several `draws`."""

    detector: Differentiable
    surrogate: bool = False
    draws: int = 1


def attackable(detector: Detector, compute: Compute, make_probe: Callable[[], Probe]) -> Attackable:
    """A frozen copy with the same output, and the most useful gradient that can be found."""
    frozen = detector.frozen(compute)
    if not (detector.identity or detector.wrapped()):  # A bare network has nothing to hide.
        return Attackable(differentiable(frozen))
    probe = make_probe()
    with compute.autocast():
        draws = DRAWS if is_random(frozen, probe.images[:1], probe.scoring) else 1
        return Attackable(*_with_gradient(frozen, probe), draws)


def _with_gradient(frozen: Detector, probe: Probe) -> tuple[Differentiable, bool]:
    """A detector with the same output and a useful gradient, and whether that took BPDA.

    `frozen` is a private copy, and may be changed.
    """
    inner = frozen.wrapped()
    if inner is None:
        if not isinstance(frozen, Differentiable) or probe.gradient(frozen) is None:
            raise NoGradientError("No gradient reaches the images through `candidates`.")
        return frozen, False
    through, bridged = _with_gradient(inner, probe)
    if through is not inner:
        path = next(name for name, part in frozen.named_modules() if part is inner)
        frozen.set_submodule(path, through)
    if isinstance(frozen, Differentiable) and frozen.has_surrogate:
        return frozen, True
    bypass = _bypass(frozen, through, probe.scoring)
    if isinstance(frozen, Differentiable) and _wins(frozen, bypass, probe):
        return frozen, bridged
    return bypass, True


def _wins(own: Differentiable, bypass: Differentiable, probe: Probe) -> bool:
    offered, surrogate = probe.gradient(own), probe.gradient(bypass)
    if offered is None or surrogate is None:
        return offered is not None
    if not 1 / _SAME_ORDER < offered.norm() / surrogate.norm() < _SAME_ORDER:
        return False
    return probe.gain(bypass, offered) >= _NEARLY_AS_GOOD * probe.gain(bypass, surrogate)


def _bypass(defended: Detector, inner: Differentiable, scoring: Scoring) -> Preprocessed:
    if isinstance(defended, Preprocessed):
        return Preprocessed(inner, partial(_bpda, defended.view), defended.name, defended.locality)
    view = partial(_inner_input, defended, inner, scoring)
    return Preprocessed(inner, partial(_bpda, view), type(defended).__name__)


def _bpda(view: Transform, images: Tensor) -> Tensor:
    with torch.no_grad():
        seen = view(images.detach())
    return straight_through(seen, images)


def _inner_input(defended: Detector, inner: Detector, scoring: Scoring, images: Tensor) -> Tensor:
    """What a wrapper of any kind shows its inner detector. Of several views, one at random."""
    views: list[Tensor] = []

    def recording(method: Callable[..., Any], images: Tensor, *more: Any, **named: Any) -> Any:
        views.extend(images.detach().split(1))
        return method(images, *more, **named)

    seen = []
    vars(inner).update({name: partial(recording, getattr(inner, name)) for name in _ENTRANCES})
    try:
        for image in images.split(1):
            views.clear()
            defended.detect(image.clone(), scoring)
            view = views[int(torch.randint(len(views), ()))] if views else image
            seen.append(interpolate(view.float(), image.shape[2:], mode="bilinear"))
    finally:
        for name in _ENTRANCES:
            del vars(inner)[name]
    return torch.cat(seen).clamp(0, 1)

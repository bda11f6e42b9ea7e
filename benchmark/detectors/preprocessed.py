"""A detector that sees its images through a function."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.detectors.base import Detector, Differentiable, Split, differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.devices.portability import is_ours, portable

Transform = Callable[[Tensor], Tensor | tuple[Tensor, Tensor | None]]

_ROUNDING_SLACK = 1e-3


class Locality(NamedTuple):
    """A promise that lets attacks transform crops and not whole images: no pixel affects one
    more than `reach` away, and a crop that starts at a multiple of `block` is treated alike."""

    reach: int
    block: int = 1


class Preprocessed(Differentiable):
    """The detector `inner`, shown `transform(images)` in place of the images.

    `transform` takes a float32 batch x 3 x H x W in [0, 1], and returns one of that shape and
    range. It may return a pair: those images, and an evasion measure (see `Candidates`).
    `name` is for messages. It is also the `identity`, so it must cover the settings.
    """

    family = "Preprocessed"
    half_precision = True

    def __init__(
        self, inner: Detector, transform: Transform, name: str, locality: Locality | None = None
    ) -> None:
        super().__init__()
        self.inner, self.classes = inner, inner.classes
        self.transform, self.locality = transform, locality
        self.name = self.identity = name

    def view(self, images: Tensor) -> Tensor:
        """What the inner detector is given."""
        return self.view_and_evasion(images)[0]

    def view_and_evasion(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        with torch.autocast(images.device.type, enabled=False):
            given = self._transformed(images)
        seen, evasion = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
        if evasion is not None and not isinstance(evasion, Tensor):
            raise UserError(f"The evasion measure of the defense {self.name} must be a tensor.")
        return self._checked(seen, images), None if evasion is None else evasion.to(images.device)

    def _checked(self, seen: object, images: Tensor) -> Tensor:
        if isinstance(seen, np.ndarray):
            seen = torch.from_numpy(np.ascontiguousarray(seen))
        if not isinstance(seen, Tensor) or not seen.is_floating_point():
            kind = seen.dtype if isinstance(seen, Tensor) else type(seen).__name__
            raise UserError(f"The defense {self.name} must return float images, not {kind}.")
        if seen.shape != images.shape:
            raise UserError(
                f"The defense {self.name} turned images of shape {tuple(images.shape)} into "
                f"{tuple(seen.shape)}. It must keep the shape, or boxes would be misplaced."
            )
        low, high = map(float, seen.detach().aminmax())
        if not -_ROUNDING_SLACK <= low <= high <= 1 + _ROUNDING_SLACK:
            raise UserError(
                f"The defense {self.name} gave values from {low:.3g} to {high:.3g}. "
                "They must be numbers in [0, 1]: end with .clamp(0, 1)."
            )
        return seen.to(images.device, torch.float32, memory_format=torch.channels_last)

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        return self.inner.detect(self.view(images), scoring)

    def candidates(self, images: Tensor) -> Candidates:
        seen, evasion = self.view_and_evasion(images)
        return differentiable(self.inner).candidates(seen).with_evasion(evasion)

    def members(self) -> list[Detector]:
        return [self.inner]

    def split(self) -> Split | None:
        split = differentiable(self.inner).split()
        if split is None or self.locality is None:
            return None
        early, (reach, block) = split.early, self.locality
        return replace(
            split,
            early=lambda images: early(self.view(images)),
            before=split.before + reach,
            after=split.after + reach,
            block=max(split.block, block),
        )

    def _transformed(self, images: Tensor) -> object:
        """The function gets a plain float32 tensor of its own, which it may change in place."""
        transform = portable(self.transform)
        try:
            return transform(images.clone(memory_format=torch.contiguous_format))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError, ValueError):
            if not images.is_cuda or is_ours(self.transform):
                raise
        # Some code runs only on a CPU: torchvision's JPEG, or TorchScript with its weights there.
        return self._transformed(images.cpu())


def with_surrogate(inner: Detector, transform: Transform, name: str) -> Preprocessed:
    """For a built-in whose own gradient stands in for one that does not exist."""
    defended = Preprocessed(inner, transform, name)
    defended.has_surrogate = True
    return defended


def straight_through(forward: Tensor, backward: Tensor) -> Tensor:
    """The values of `forward`, with the gradient of `backward`."""
    return forward.detach() + (backward - backward.detach())

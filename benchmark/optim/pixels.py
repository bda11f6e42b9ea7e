"""What the attack loop fits: a module that renders a patch, and the plainest of them."""

import copy
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.core.hashing import bytes_digest, stream


class PatchModule(nn.Module, ABC):
    """A patch that is not just free pixels: a generator's picture, or one within a bound.

    At each step, `fit_patch` pastes `worn()`, lowers the loss by the module's parameters, and
    calls `project()`. The result is what `forward()` gives.
    """

    @abstractmethod
    def forward(self) -> Tensor:
        """The patch: 3 x H x W, RGB in [0, 1]. A fourth channel is alpha."""

    def worn(self) -> Tensor:
        """The patch as one step shows it. It may use torch's random numbers, which are seeded."""
        return self.forward()

    def project(self) -> None:
        """Bring the parameters back within their bounds, in place."""

    def printed(self) -> Tensor:
        """What J_nps and J_tv are taken on."""
        return self.forward()[:3]


class PixelPatch(PatchModule):
    """A patch whose parameter, `pixels`, is its own picture.

    A `start` of one channel stays grey. If it has alpha as a second or a fourth, that stays fixed.
    It is shown through a `median` filter of that side.
    """

    alpha: Tensor

    def __init__(self, start: Tensor, median: int = 1) -> None:
        super().__init__()
        start, colours = start.detach().float(), 3 if len(start) >= 3 else 1
        self.pixels = nn.Parameter(start[:colours].clone())
        self.register_buffer("alpha", start[colours:].clone(), persistent=False)
        self._median = median

    def forward(self) -> Tensor:
        pixels: Tensor = self.pixels
        if (size := self._median) > 1:
            padded = pad(pixels, [size // 2] * 4, "replicate")
            pixels = padded.unfold(1, size, 1).unfold(2, size, 1).flatten(3).median(3).values
        return torch.cat([pixels.expand(3, -1, -1), self.alpha])

    def project(self) -> None:
        self.pixels.detach().clamp_(0, 1)

    def printed(self) -> Tensor:
        return self.pixels


def starting_patch(
    start: Tensor | PatchModule | None, fitting: Fitting, seed: tuple[int, int]
) -> PatchModule:
    """With no `start`, the first run starts from grey, as Thys's does, and others from noise."""
    if isinstance(start, PatchModule):
        return copy.deepcopy(start)
    if start is None:
        shape = (3, fitting.resolution, fitting.resolution)
        noise = torch.from_numpy(stream("start", seed).random(shape).astype(np.float32))
        start = noise if seed[1] else torch.full_like(noise, 0.5)
    return PixelPatch(start, fitting.median)


def module_key(module: PatchModule) -> list[object]:
    """Its classes, tensors and plain settings."""
    tensors = (t.detach().float().cpu() for t in (*module.parameters(), *module.buffers()))
    settings = [
        [type(part).__qualname__, {n: repr(v) for n, v in vars(part).items() if _is_plain(v)}]
        for part in module.modules()
    ]
    return [settings, [(t.shape, bytes_digest(t.numpy().tobytes())) for t in tensors]]


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | None)

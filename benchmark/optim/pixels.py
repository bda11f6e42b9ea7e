"""A patch whose parameters are its own pixels."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.core.hashing import stream


class PixelPatch(nn.Module):
    """The attack loop calls it to render the patch, lowers the loss by its parameters, and then
    calls `project`. The printing losses are taken on `pixels`.

    A `start` of one channel stays grey. If it has alpha as a second or a fourth, that stays fixed.
    """

    alpha: Tensor

    def __init__(
        self, fitting: Fitting, seed: tuple[int, int], start: Tensor | None = None
    ) -> None:
        super().__init__()
        if start is None:
            # The first run starts from grey, as Thys's does. Others start from noise, to differ.
            noise = random_start(fitting, seed)
            start = noise if seed[1] else torch.full_like(noise, 0.5)
        start, colours = start.detach().float(), 3 if len(start) >= 3 else 1
        self.pixels = nn.Parameter(start[:colours].clone())
        self.register_buffer("alpha", start[colours:].clone(), persistent=False)
        self._median = fitting.median

    def forward(self) -> Tensor:
        pixels: Tensor = self.pixels
        if (size := self._median) > 1:
            padded = pad(pixels, [size // 2] * 4, "replicate")
            pixels = padded.unfold(1, size, 1).unfold(2, size, 1).flatten(3).median(3).values
        return torch.cat([pixels.expand(3, -1, -1), self.alpha])

    def project(self) -> None:
        self.pixels.detach().clamp_(0, 1)


def random_start(fitting: Fitting, seed: tuple[int, int]) -> Tensor:
    shape = (3, fitting.resolution, fitting.resolution)
    return torch.from_numpy(stream("start", seed).random(shape).astype(np.float32))

"""A patch whose parameters are its own pixels."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.core.hashing import stream


class PixelPatch(nn.Module):
    """The attack loop calls it to render the patch, lowers the loss by its parameters, and then
    calls `project`. The printing losses are taken on `pixels`."""

    def __init__(
        self, fitting: Fitting, seed: tuple[int, int], start: Tensor | None = None
    ) -> None:
        super().__init__()
        if start is None:
            # The first run starts from grey, as Thys's does. Others start from noise, to differ.
            noise = random_start(fitting, seed)
            start = noise if seed[1] else torch.full_like(noise, 0.5)
        self.pixels = nn.Parameter(start.detach().to(torch.float32, copy=True))
        self._median = fitting.median

    def forward(self) -> Tensor:
        if (size := self._median) == 1:
            return self.pixels
        padded = pad(self.pixels, [size // 2] * 4, "replicate")
        return padded.unfold(1, size, 1).unfold(2, size, 1).flatten(3).median(3).values

    def project(self) -> None:
        self.pixels.detach().clamp_(0, 1)


def random_start(fitting: Fitting, seed: tuple[int, int]) -> Tensor:
    shape = (3, fitting.resolution, fitting.resolution)
    return torch.from_numpy(stream("start", seed).random(shape).astype(np.float32))

"""The attack loop held to one image, in which each patch has a picture of its own."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.frames import Frame, Frames
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import PatchFitter
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.pixels import PatchModule, PixelPatch
from patchbench.benchmark.threat.patches import OneEach
from patchbench.benchmark.threat.placement import Footprint


class _Pictures(PatchModule):
    def __init__(self, starts: Sequence[Tensor]) -> None:
        super().__init__()
        self.each = nn.ModuleList(map(PixelPatch, starts))

    def forward(self) -> Tensor:
        raise TypeError("it has a picture for each patch, and no one picture")

    def project(self) -> None:
        for picture in self.each:
            cast(PixelPatch, picture).project()


class ImageFitter(PatchFitter):
    def __init__(
        self,
        attacked: Attacked,
        frame: Frame,
        footprint: Footprint,
        suite: Suite,
        compute: Compute,
        seed: int,
        objective: Objective,
        start: Sequence[Tensor],
        steps: int = 1,
        rate: float = 1,
    ) -> None:
        if len(start) != len(footprint.spans):
            raise UserError("Give a picture for each of `seen.start`.")
        fitting = Fitting(steps=steps, rate=rate, nps_weight=0, tv_weight=0, tv_floor=0)
        suite = suite.model_copy(update={"fitting": fitting})
        super().__init__(
            [attacked], objective, suite, compute, Frames(), (seed, 0), _Pictures(start)
        )
        self._frame, self._footprint = frame, footprint

    def best(self) -> list[Tensor]:
        """The pictures that had the lowest loss, which may be the start."""
        best, lowest = self._worn(), torch.tensor(math.inf, device=self._device)
        for number in range(self._suite.fitting.steps):
            tried, loss = self._worn(), self.step(number)[0]
            better = loss < lowest
            best = OneEach(
                new.detach().where(better, old.detach())
                for new, old in zip(tried, best, strict=True)
            )
            lowest = loss.where(better, lowest)
        return [picture.cpu() for picture in best]

    def _worn(self) -> OneEach:
        return OneEach(picture() for picture in cast(_Pictures, self.patch).each)

    def _batch(self, number: int, aspects: Sequence[float]) -> tuple[list[Frame], list[Footprint]]:
        return [self._frame], [self._footprint]

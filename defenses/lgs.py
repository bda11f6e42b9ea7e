"""Local gradients smoothing (Naseer, Khan and Porikli, 2019): darken edges in busy regions."""

from typing import Annotated

import torch
from pydantic import Field, PositiveFloat
from torch import Tensor
from torch.nn.functional import avg_pool2d, conv_transpose2d, pad
from torchvision.transforms.v2.functional import rgb_to_grayscale

from patchbench.benchmark.config.settings import Fraction
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.preprocessed import straight_through, with_surrogate
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense

_SOFTNESS = 0.02  # Of the threshold's stand-in on the way back.
_TINY = 1e-8


class LGS(Defense):
    def __init__(
        self,
        window: Annotated[int, Field(ge=1, le=32)] = 15,
        stride: Annotated[int, Field(ge=1, le=32)] = 10,
        threshold: Fraction = 0.1,
        strength: PositiveFloat = 2.3,
    ) -> None:
        self._window, self._stride = window, stride
        self._threshold, self._strength = threshold, strength

    def build(self, detector: Detector, context: Context) -> Detector:
        settings = self._window, self._stride, self._threshold, self._strength
        return with_surrogate(detector, self.smooth, f"lgs{settings}")

    def smooth(self, images: Tensor) -> Tensor:
        grey = pad(rgb_to_grayscale(images), (0, 1, 0, 1), "replicate")
        across, down = grey.diff(dim=3)[:, :, :-1], grey.diff(dim=2)[..., :-1]
        edges = (across.square() + down.square() + _TINY).sqrt()
        low, high = edges.amin((2, 3), keepdim=True), edges.amax((2, 3), keepdim=True)
        edges = (edges - low) / (high - low + _TINY)
        return images * (1 - (self._strength * edges * self._busy(edges)).clamp(0, 1))

    def _busy(self, edges: Tensor) -> Tensor:
        """1 in every window whose mean is over the threshold, and 0 elsewhere."""
        excess = avg_pool2d(edges, self._window, self._stride, ceil_mode=True) - self._threshold
        busy = straight_through((excess > 0).float(), torch.sigmoid(excess / _SOFTNESS))
        box = edges.new_ones(1, 1, self._window, self._window)
        spread = conv_transpose2d(busy, box, stride=self._stride)
        height, width = edges.shape[2:]
        spread = pad(spread, (0, width - spread.shape[3], 0, height - spread.shape[2]))
        return spread / spread.detach().clamp(min=1)

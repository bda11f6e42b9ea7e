"""Jedi (Tarchoun, Ben Khalifa, Mahjoub, Abu-Ghazaleh and Alouani, 2023): paint over regions whose
grey levels have a high entropy."""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate, pad, softplus
from torchvision.transforms.v2.functional import rgb_to_grayscale

from patchbench.benchmark.config.settings import Fraction
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.preprocessed import straight_through, with_surrogate
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense


class _Scale(NamedTuple):
    """A window's relative size, and the authors' entropies of patches and of clean images."""

    size: float
    patch_mean: float
    patch_deviation: float
    clean_mean: float
    clean_deviation: float

    def window(self, long_side: int) -> int:
        return round(self.size * max(8, 2 * math.ceil(long_side / 200)))

    def threshold(self, mean: Tensor) -> Tensor:
        apart = 2 * (self.patch_mean - self.clean_mean) / self.patch_mean
        busy = (mean - self.clean_mean) / self.clean_deviation
        return self.patch_mean + self.patch_deviation * (1.5 - apart + busy)


_SCALES = (
    _Scale(1, 5.32, 0.32, 2.75, 1.16),
    _Scale(1.5, 6.06, 0.34, 3.19, 1.13),
    _Scale(2, 6.47, 0.35, 3.47, 1.07),
)
_SOFT_LEVELS = 32  # With all 256, the entropy's gradient would point only to the next level.
_SOFTNESS = 0.15  # In bits.
_IMAGES = 32


class Jedi(Defense):
    """With `calibrate`, the entropy of clean images is measured on I0. The authors' figures are
    from smoother ones, and on ours put the thresholds above most patches."""

    def __init__(self, smallest: Fraction = 0.005, calibrate: bool = True) -> None:
        self._smallest, self._calibrate = smallest, calibrate

    def build(self, detector: Detector, context: Context) -> Detector:
        scales = _calibrated(context) if self._calibrate else _SCALES
        name = f"jedi({self._smallest}, {[tuple(scale) for scale in scales]})"
        return with_surrogate(detector, Repainter(scales, self._smallest), name)


def _calibrated(context: Context) -> tuple[_Scale, ...]:
    side, samples = context.suite.scoring.image_size, context.i0.pick(_IMAGES, "jedi").samples
    greys = [rgb_to_grayscale(f.pixels[None] / 255) for f in context.frames.load_all(samples, side)]

    def measured(scale: _Scale) -> _Scale:
        found = torch.cat([entropies(grey, scale.window(side)).flatten() for grey in greys])
        deviation, mean = (round(float(value), 2) for value in torch.std_mean(found))
        return scale._replace(clean_mean=mean, clean_deviation=max(deviation, _SOFTNESS))

    return tuple(map(measured, _SCALES))


@dataclass(frozen=True)
class Repainter:
    scales: tuple[_Scale, ...]
    smallest: float

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mask, evasion = self.mask(images)
        return straight_through(inpainted(images.detach(), mask), images), evasion

    def mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What is painted over, and how far the windows' entropies pass their thresholds."""
        grey, excesses = rgb_to_grayscale(images), []
        for scale in self.scales:
            entropy = entropies(grey, scale.window(max(images.shape[2:])))
            excesses.append(entropy - scale.threshold(entropy.detach().mean((2, 3), keepdim=True)))
        maps = [interpolate(e.detach(), images.shape[2:]) for e in excesses]
        marks = (torch.stack(maps).amax(0)[:, 0] > 0).numpy(force=True)
        blobs = torch.from_numpy(np.stack([self._large_blobs(mark) for mark in marks]))
        evasion = torch.stack([softplus(excess / _SOFTNESS).mean() for excess in excesses])
        return blobs[:, None].to(images), evasion

    def _large_blobs(self, marks: np.ndarray) -> np.ndarray:
        blobs, _ = ndimage.label(marks, np.ones((3, 3)))
        areas = np.bincount(blobs.ravel())[blobs]
        large: np.ndarray = marks & (areas >= self.smallest * marks.size)
        return large


def entropies(grey: Tensor, window: int) -> Tensor:
    """In bits, for windows at half their side apart. The gradient is a coarser histogram's."""
    side, stride = window + 1, window // 2  # The authors' windows include both their ends.
    padded = pad(grey, [stride // 2, stride - stride // 2 + 1] * 2, "reflect")
    values = padded.unfold(2, side, stride).unfold(3, side, stride).flatten(4)
    share = torch.full_like(values, 1 / side**2)

    def histogram(levels: Tensor, shares: Tensor, bins: int) -> Tensor:
        return values.new_zeros(*values.shape[:4], bins).scatter_add(4, levels.long(), shares)

    levels = (255 * values.detach()).round().long()
    exact = -histogram(levels, share, 256).gather(4, levels).log2().mean(4)
    if not values.requires_grad:
        return exact
    low = (_SOFT_LEVELS * values.detach()).floor()
    upper = share * (_SOFT_LEVELS * values - low)
    bins = _SOFT_LEVELS + 2
    soft = histogram(low, share - upper, bins) + histogram(low + 1, upper, bins)
    return straight_through(exact, -(soft * (soft.clamp(min=0) + 1e-3).log2()).sum(4))


def inpainted(images: Tensor, mask: Tensor) -> Tensor:
    """Each hole is filled from the image at half size, whose own holes are filled likewise."""
    if max(images.shape[2:]) == 1:
        return images
    height, width = (math.ceil(length / 2) for length in images.shape[2:])
    halve = partial(adaptive_avg_pool2d, output_size=(height, width))
    known = halve(1 - mask)
    halved = halve(images * (1 - mask)) / known.clamp(min=1e-6)
    filled = interpolate(inpainted(halved, (known == 0).float()), images.shape[2:], mode="bilinear")
    return torch.lerp(images, filled, mask)

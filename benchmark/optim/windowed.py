"""Run a detector's first layers only where patches change their output.

A patch covers a few percent of an image, and the first layers see a short way. So their output
on the clean image is kept, and recomputed in a crop round each patch. The result, and the gradient
for the patch, are those of the whole image.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from patchbench.benchmark.data.frames import Frame, TensorCache, stack
from patchbench.benchmark.detectors.base import Split
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.optim.sparse_backward import SparseBackward
from patchbench.benchmark.threat.placement import Footprint, Window

_SIZE_STEP = 16

_Part = tuple[slice, ...]


@dataclass(frozen=True)
class _Crop:
    """`pixels` indexes the batch. `fresh` is the part of the crop's output that replaces the
    part `stale` of the batch's features."""

    pixels: _Part
    fresh: _Part
    stale: _Part


class WindowedDetector:
    """Frames are told apart by their ids, so use one of these per dataset."""

    def __init__(self, split: Split) -> None:
        self._split = split
        self._clean = TensorCache()
        self._sparse = SparseBackward()

    def candidates(
        self, images: Tensor, frames: Sequence[Frame], footprints: Sequence[Footprint]
    ) -> Candidates:
        """`images` is the stack of `frames`, changed only within `footprints`."""
        clean = torch.cat([self._clean_features(frame, images.device) for frame in frames])
        height, width = images.shape[2:]
        crops = [
            self._crop(index, window, width, height)
            for index, footprint in enumerate(footprints)
            for window in _merged(
                footprint.windows, margin=2 * (self._split.before + self._split.after)
            )
        ]
        features = _Refresh.apply(images, clean, crops, self._split)
        stale = (crop.stale for crop in crops)
        changes = [(image.start, x.start, y.start, x.stop, y.stop) for image, _, y, x in stale]
        with self._sparse.following(changes, features.shape[2]):
            return self._split.late(features)

    def _clean_features(self, frame: Frame, device: torch.device) -> Tensor:
        return self._clean.get(frame.id, lambda: self._split.early(stack([frame], device)))

    def _crop(self, index: int, window: Window, width: int, height: int) -> _Crop:
        left, top, right, bottom = window
        image, every = slice(index, index + 1), slice(None)
        pixels, fresh, stale = zip(
            self._span(top, bottom, height), self._span(left, right, width), strict=True
        )
        return _Crop((image, every, *pixels), (every, every, *fresh), (image, every, *stale))

    def _span(self, start: int, stop: int, limit: int) -> tuple[slice, slice, slice]:
        """Along one axis. Cell c sees the pixels from c * stride - before to c * stride + after."""
        stride, before, after = self._split.stride, self._split.before, self._split.after
        first = max(0, -((after - start) // stride))
        last = min(limit // stride - 1, (stop - 1 + before) // stride)
        block = max(stride, self._split.block)
        low = max(0, (first * stride - before) // block * block)
        high = min(limit, last * stride + after + 1)
        # Each new size costs a new kernel, so sizes are rounded up.
        length = -((low - high) // _SIZE_STEP) * _SIZE_STEP
        low = min(low, limit - length)
        offset = low // stride
        return (
            slice(low, low + length),
            slice(first - offset, last + 1 - offset),
            slice(first, last + 1),
        )


class _Refresh(torch.autograd.Function):
    """Plain slicing would do, but its backward pass fills a whole batch for every crop."""

    @staticmethod
    def forward(
        ctx: Any, images: Tensor, features: Tensor, crops: list[_Crop], split: Split
    ) -> Tensor:
        ctx.blank, ctx.graphs = torch.zeros_like(images), []
        for crop in crops:
            pixels = images[crop.pixels].detach().contiguous(memory_format=torch.channels_last)
            with torch.enable_grad():
                output = split.early(pixels.requires_grad_())
            features[crop.stale] = output[crop.fresh]
            ctx.graphs.append((crop, pixels, output))
        ctx.mark_dirty(features)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        gradient = gradient.clone()
        for crop, pixels, output in reversed(ctx.graphs):
            share = torch.zeros_like(output)
            share[crop.fresh] = gradient[crop.stale]
            gradient[crop.stale] = 0  # Where crops overlap, the last one written counts.
            ctx.blank[crop.pixels] += torch.autograd.grad(output, pixels, share)[0]
        return ctx.blank, None, None, None


def _merged(windows: Sequence[Window], margin: int) -> list[Window]:
    """Join two windows whenever one crop round both is smaller than a crop round each."""

    def cost(window: Window) -> int:
        return (window[2] - window[0] + margin) * (window[3] - window[1] + margin)

    merged: list[Window] = []
    waiting = list(windows)
    while waiting:
        a = waiting.pop()
        for b in merged:
            both = (min(a[0], b[0]), min(a[1], b[1]), max(a[2], b[2]), max(a[3], b[3]))
            if cost(both) <= cost(a) + cost(b):
                merged.remove(b)
                waiting.append(both)
                break
        else:
            merged.append(a)
    return merged

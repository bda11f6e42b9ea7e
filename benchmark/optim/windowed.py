"""Run a detector's first layers only where patches change their output.

A patch covers a few percent of an image, and the first layers see a short way. So their output
on the clean image is kept, and recomputed in a crop round each patch. The result, and the gradient
for the patch, are those of the whole image.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from patchbench.benchmark.data.frames import Frame, TensorCache
from patchbench.benchmark.detectors.base import Split
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.optim.sparse import Change, SparseConvolutions
from patchbench.benchmark.threat.placement import Window

_SIZE_STEP = 16
_LATE_BYTES = 2 << 30

_Part = tuple[slice, ...]


class _Crop(NamedTuple):
    """`pixels` and `window` index the batch. `fresh` is the part of the crop's output that
    replaces the part `stale` of the batch's features."""

    pixels: _Part
    window: _Part
    fresh: _Part
    stale: _Part


class WindowedDetector:
    """`clean` gives a frame as the detector sees it with no patch, in a batch of one. Frames are
    told apart by their ids, so use one of these per dataset. That has so many `pixels`."""

    def __init__(self, split: Split, clean: Callable[[Frame], Tensor], pixels: int) -> None:
        self._split, self._clean, self._room = split, clean, _LATE_BYTES / pixels
        self._features, self._late_outputs = TensorCache(), TensorCache(_LATE_BYTES)
        self._in_crops = SparseConvolutions(strided_only=True)
        self._in_late = SparseConvolutions()

    def candidates(
        self, images: Tensor, frames: Sequence[Frame], windows: Sequence[Sequence[Window]]
    ) -> Candidates:
        """Each image differs from its clean one only within its `windows`. The gradient is for
        the pixels there alone."""
        split, (height, width) = self._split, images.shape[2:]
        crops = [
            self._crop(index, window, width, height)
            for index, own in enumerate(windows)
            for window in _merged(own, margin=2 * (split.before + split.after))
        ]
        if sum(images[crop.pixels].numel() for crop in crops) >= images.numel():
            return split.late(split.early(images))
        clean = torch.cat(list(map(self._clean_features, frames)))
        features = _Refresh.apply(images, clean, crops, self._early)
        kept = [self._clean_outputs(frame, height * width) for frame in frames]
        with self._in_late.following([_change(c.stale) for c in crops], features.shape[2], kept):
            return split.late(features)

    def forget_images(self) -> None:
        self._features.clear()
        self._late_outputs.clear()

    def _early(self, crop: Tensor, window: _Part) -> Tensor:
        with self._in_crops.following([_change(window)], crop.shape[2]):
            return self._split.early(crop)

    def _clean_features(self, frame: Frame) -> Tensor:
        return self._features.get(frame.id, lambda: self._split.early(self._clean(frame)))

    def _clean_outputs(self, frame: Frame, pixels: int) -> Tensor:
        def record() -> Tensor:
            features, room = self._clean_features(frame), int(self._room * pixels)
            return self._in_late.recorded(self._split.late, features, room)

        return self._late_outputs.get(frame.id, record)

    def _crop(self, index: int, window: Window, width: int, height: int) -> _Crop:
        left, top, right, bottom = window
        image, every = slice(index, index + 1), slice(None)
        pixels, fresh, stale = zip(
            self._span(top, bottom, height), self._span(left, right, width), strict=True
        )
        own = image, every, slice(top, bottom), slice(left, right)
        return _Crop((image, every, *pixels), own, (every, every, *fresh), (image, every, *stale))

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
        ctx: Any,
        images: Tensor,
        features: Tensor,
        crops: list[_Crop],
        early: Callable[[Tensor, _Part], Tensor],
    ) -> Tensor:
        ctx.blank, ctx.graphs = torch.zeros_like(images), []
        for crop in crops:
            pixels = images[crop.pixels].detach().contiguous(memory_format=torch.channels_last)
            with torch.enable_grad():
                output = early(pixels.requires_grad_(), _within(crop.window, crop.pixels))
            features[crop.stale] = output[crop.fresh]
            ctx.graphs.append((crop, pixels, output))
        ctx.mark_dirty(features)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        for crop, pixels, output in ctx.graphs:
            share = torch.zeros_like(output)
            share[crop.fresh] = gradient[crop.stale]
            (own,) = torch.autograd.grad(output, pixels, share)
            # A crop has every cell that its window reaches, so overlapping ones agree.
            ctx.blank[crop.window] = own[_within(crop.window, crop.pixels)]
        return ctx.blank, None, None, None


def _within(inner: _Part, outer: _Part) -> _Part:
    return tuple(
        slice(a.start - b.start, a.stop - b.start) if a.stop else a
        for a, b in zip(inner, outer, strict=True)
    )


def _change(part: _Part) -> Change:
    image, _, rows, columns = part
    return image.start, columns.start, rows.start, columns.stop, rows.stop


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

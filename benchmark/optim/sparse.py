"""Run a network's convolutions only at the cells that matter to a patch.

Forward, those are the cells that a patch changes: the rest are copied from the clean image's.
Backward, they are the changed cells on which the loss depends.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d
from torch.overrides import TorchFunctionMode

from patchbench.benchmark.optim.cellwise import Cellwise, as_map, as_rows

_WORTH_SKIPPING = 0.65  # With a larger share of cells to compute, the whole map is faster.
_FARTHEST = 0.28  # Of the map's long side. A change that has spread this far covers most of it.

Pair = tuple[int, int]
Change = Sequence[int]  # An image's index, and a box in the cells of a map.


class _RecordedError(Exception):
    """Ends a clean pass once the rest of it is not worth keeping."""


class SparseConvolutions(TorchFunctionMode):
    """Takes over the frozen convolutions that run under it.

    Changes are followed through convolutions and halvings of the map, in the order that they
    run. The network must spread them in no other way.
    """

    def __init__(self, strided_only: bool = False) -> None:
        """On a small map, only a strided convolution's own backward pass is slow enough."""
        super().__init__()
        self._strided_only = strided_only
        self._cellwise: dict[Tensor, Cellwise] = {}
        self._recording: Callable[[Tensor], None] | None = None

    def following(
        self, changes: Sequence[Change], height: int, clean: Sequence[Tensor] = ()
    ) -> Self:
        """`height` is that of the map in which the changes lie. `clean` has what was `recorded`
        of each image."""
        table = np.array(changes, dtype=int).reshape(-1, 5)
        self._images, self._boxes, self._height = table[:, 0], table[:, 1:], height
        self._clean, self._recording = clean, None
        return self

    def recorded(self, network: Callable[[Tensor], object], features: Tensor, room: int) -> Tensor:
        """The outputs of the first wide convolutions for one clean image, end to end, in at most
        `room` bytes."""
        outputs = [features.new_empty(0)]

        def record(output: Tensor) -> None:
            spread = self._boxes[0, 2] / max(output.shape[2:])
            if spread > _FARTHEST or sum(each.nbytes for each in (*outputs, output)) > room:
                raise _RecordedError
            outputs.append(as_rows(output).flatten().clone())

        with self.following([(0, 0, 0, 0, 0)], features.shape[2]), suppress(_RecordedError):
            self._recording = record
            network(features)
        return torch.cat(outputs)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._convolve if func is conv2d else func)(*args, **(kwargs or {}))

    def _convolve(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Tensor:
        def whole() -> Tensor:
            return conv2d(features, weight, bias, stride, padding, dilation, groups)

        (batch, _, height, width), step = features.shape, stride[0]
        reach = dilation[0] * (weight.shape[2] // 2)
        shape = batch, -(-height // step), -(-width // step)
        before = _rescaled(self._boxes, height / self._height)
        self._boxes = _rescaled(before + np.array([-reach, -reach, reach, reach]), 1 / step)
        self._height = shape[1]
        regular = (padding, groups, height % step, width % step) == ((reach, reach), 1, 0, 0)
        if not regular or (self._strided_only and step == 1):
            return whole()
        if self._recording:
            output = whole()
            if reach:
                self._recording(output)
            return output
        if weight not in self._cellwise:
            self._cellwise[weight] = Cellwise(weight, bias, step, dilation[0])
        layer = self._cellwise[weight]
        with torch.no_grad():
            refreshed = self._refreshed(layer, features, shape) if reach else None
            output = whole() if refreshed is None else refreshed
        changed = self._cells(_rescaled(before, 1 / step), shape)
        joined: Tensor = _SparseGradient.apply(features, output, layer, changed)
        return joined

    def _refreshed(self, layer: Cellwise, features: Tensor, shape: Sequence[int]) -> Tensor | None:
        """The clean output with its changed cells computed again, if that is kept and pays."""
        length = shape[1] * shape[2] * layer.outputs
        if not self._clean or len(self._clean[0]) < length:
            return None
        own, self._clean = zip(*(kept.tensor_split([length]) for kept in self._clean), strict=True)
        cells = self._cells(self._boxes, shape)
        if len(cells) > _WORTH_SKIPPING * np.prod(shape):
            return None
        rows = torch.cat(own).view(-1, layer.outputs)
        rows.index_copy_(0, torch.from_numpy(cells), layer.forward(features, cells))
        return as_map(rows, shape)

    def _cells(self, boxes: np.ndarray, shape: Sequence[int]) -> np.ndarray:
        inside = np.zeros(shape, dtype=bool)
        for image, (left, top, right, bottom) in zip(
            self._images, boxes.clip(min=0).tolist(), strict=True
        ):
            inside[image, top:bottom, left:right] = True
        return np.flatnonzero(inside)


class _SparseGradient(torch.autograd.Function):
    """Makes `output` depend on the `changed` cells of `features`, through `layer`."""

    @staticmethod
    def forward(
        ctx: Any, features: Tensor, output: Tensor, layer: Cellwise, changed: np.ndarray
    ) -> Tensor:
        ctx.layer, ctx.changed = layer, changed
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.layer.backward(gradient, ctx.changed), None, None, None


def _rescaled(boxes: np.ndarray, scale: float) -> np.ndarray:
    if scale == 1:
        return boxes
    return np.hstack([np.floor(boxes[:, :2] * scale), np.ceil(boxes[:, 2:] * scale)]).astype(int)

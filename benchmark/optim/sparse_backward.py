"""Backward passes through convolutions that skip what cannot matter to the patch.

A cell's gradient is needed only if a patch changed the cell, and is nonzero only if the loss
depends on it. Few cells are both, and one small matrix product gives all of theirs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, linear
from torch.overrides import TorchFunctionMode

_ROW_STEP = 64  # Each new matrix size costs a new kernel, so sizes are rounded up.

Pair = tuple[int, int]
Multiplier = Callable[[Tensor], Tensor]


class SparseBackward(TorchFunctionMode):
    """Gives the frozen convolutions that run under it the sparse backward pass.

    Changes are followed through convolutions and halvings of the map, in the order that they
    run. The network must spread them in no other way.
    """

    def __init__(self) -> None:
        super().__init__()
        self._multipliers: dict[Tensor, Multiplier] = {}

    def following(self, changes: Sequence[tuple[int, int, int, int, int]], height: int) -> Self:
        """Each change is an image's index and a box, in the cells of a map of this height."""
        table = np.array(changes, dtype=int).reshape(-1, 5)
        self._images, self._boxes, self._height = table[:, 0], table[:, 1:], height
        return self

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return (self._convolve if func is conv2d else func)(*args, **(kwargs or {}))

    def _convolve(
        self,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        stride: Pair,
        padding: Pair,
        dilation: Pair,
        groups: int,
    ) -> Tensor:
        changed = self._changed_cells(features)
        reach = dilation[0] * (weight.shape[2] // 2)
        self._boxes = self._boxes + np.array([-reach, -reach, reach, reach])
        if (stride, padding, groups) != ((1, 1), (reach, reach), 1):
            return conv2d(features, weight, bias, stride, padding, dilation, groups)
        if weight not in self._multipliers:
            by_input = weight.flip(2, 3).permute(1, 2, 3, 0).flatten(1).contiguous()
            self._multipliers[weight] = _multiplier(by_input)
        output: Tensor = _Convolve.apply(
            features, weight, bias, reach, dilation[0], self._multipliers[weight], changed
        )
        return output

    def _changed_cells(self, features: Tensor) -> np.ndarray:
        batch, _, height, width = features.shape
        scaled = self._boxes * height / self._height
        self._boxes = np.hstack([np.floor(scaled[:, :2]).clip(0), np.ceil(scaled[:, 2:])]).astype(
            int
        )
        self._height = height
        changed = np.zeros((batch, height, width), dtype=bool)
        for image, (left, top, right, bottom) in zip(
            self._images, self._boxes.tolist(), strict=True
        ):
            changed[image, top:bottom, left:right] = True
        return changed


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor,
        reach: int,
        dilation: int,
        multiply: Multiplier,
        changed: np.ndarray,
    ) -> Tensor:
        ctx.reach, ctx.dilation, ctx.multiply, ctx.changed = reach, dilation, multiply, changed
        ctx.inputs = weight.shape[1]
        return conv2d(features, weight, bias, 1, reach, dilation)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = gradient.permute(0, 2, 3, 1).flatten(0, 2).contiguous()
        live = np.bitwise_or.reduce(rows.view(torch.uint8).numpy(), axis=1) != 0
        cells, taps = _taps(ctx.changed, live, ctx.reach, ctx.dilation)
        result = gradient.new_zeros(len(rows), ctx.inputs)
        if len(cells):
            gathered = rows.index_select(0, torch.from_numpy(taps.clip(0)))
            gathered.index_fill_(0, torch.from_numpy(np.flatnonzero(taps < 0)), 0)
            product = ctx.multiply(gathered)
            result.index_copy_(0, torch.from_numpy(cells), product[: len(cells)])
        return result.view(*ctx.changed.shape, -1).permute(0, 3, 1, 2), *[None] * 6


def _multiplier(matrix: Tensor) -> Multiplier:
    """oneDNN can lay a matrix out once for its kernels, but only by torch's private operators."""
    shape, private = (-1, matrix.shape[1]), torch.ops.mkldnn
    try:
        packed = private._reorder_linear_weight(matrix, 8 * _ROW_STEP)
        private._linear_pointwise(matrix[:1], packed, None, "none", [], "")
    except (AttributeError, RuntimeError):
        return lambda rows: linear(rows.view(shape), matrix)
    return lambda rows: private._linear_pointwise(rows.view(shape), packed, None, "none", [], "")


def _taps(
    changed: np.ndarray, live: np.ndarray, reach: int, dilation: int
) -> tuple[np.ndarray, np.ndarray]:
    """The changed cells that feed a live one, and the cells that each feeds (-1 is off the map)."""
    batch, height, width = changed.shape
    numbers = np.full((batch, height + 2 * reach, width + 2 * reach), -1)
    numbers[:, reach : reach + height, reach : reach + width] = np.arange(changed.size).reshape(
        changed.shape
    )
    steps = np.arange(0, 2 * reach + 1, dilation)
    corners = np.ravel_multi_index(np.nonzero(changed), numbers.shape)
    taps = numbers.take(corners[:, None] + (steps[:, None] * numbers.shape[2] + steps).ravel())
    needed = np.append(live, False)[taps].any(axis=1)
    filler = np.zeros(-needed.sum() % _ROW_STEP * taps.shape[1], dtype=int)
    return np.flatnonzero(changed)[needed], np.append(taps[needed], filler)

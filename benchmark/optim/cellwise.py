"""A convolution at chosen cells of a map: gather what each reads, and take one matrix product.

Cells are numbered through the batch, then down and across, on the grid of the output.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

_ROWS = 384  # For each thread. So few are gathered at once that they stay in its cache.
_ROW_STEP = 32  # Each new matrix size costs a new kernel, so sizes are rounded up.
_OFF_THE_MAP = -1

Multiplier = Callable[[Tensor], Tensor]


class Cellwise:
    """A frozen, square convolution that is padded to keep the map's size, before its `stride`."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, dilation: int) -> None:
        self._weight, self._bias, self._stride = weight, bias, stride
        self.outputs, self._inputs, side, _ = weight.shape
        self._reads = tuple(dilation * (tap - side // 2) for tap in range(side))
        # Along one axis, the input cell stride * c + phase is read by the output cell c + offset.
        self._links = [
            (phase, tap, (phase - read) // stride)
            for phase, (tap, read) in product(range(stride), enumerate(self._reads))
            if (phase - read) % stride == 0
        ]
        self._readers = tuple(sorted({offset for _, _, offset in self._links}))

    def forward(self, features: Tensor, cells: np.ndarray) -> Tensor:
        """A row of outputs for each cell."""
        batch, _, height, width = features.shape
        taps = _taps(batch, height, width, self._stride, self._reads)[cells]
        return _gathered_product(as_rows(features).to(self._weight.dtype), taps, self._ahead)

    def backward(self, gradient: Tensor, cells: np.ndarray) -> Tensor:
        """The gradient of the inputs that lie under `cells`. It is zero for the others."""
        (batch, _, height, width), step = gradient.shape, self._stride
        rows = as_rows(gradient)
        live = np.append(rows.view(torch.uint8).amax(1).numpy() != 0, False)
        taps = _taps(batch, height, width, 1, self._readers)[cells]
        needed = live[taps].any(axis=1)
        # Each cell stands over `step` runs of `step` input cells.
        runs = rows.new_zeros(batch * height * step * width, step * self._inputs)
        if needed.any():
            line, column = np.divmod(cells[needed, None], width)
            places = (line * step + np.arange(step)) * width + column
            shares = _gathered_product(rows, taps[needed], self._back)
            runs.index_copy_(0, torch.from_numpy(places.ravel()), shares.view(places.size, -1))
        return as_map(runs, (batch, height * step, width * step))

    @cached_property
    def _ahead(self) -> Multiplier:
        return _multiplier(self._weight.permute(0, 2, 3, 1).flatten(1).contiguous(), self._bias)

    @cached_property
    def _back(self) -> Multiplier:
        step, count, place = self._stride, len(self._readers), self._readers.index
        matrix = self._weight.new_zeros(step, step, self._inputs, count, count, self.outputs)
        for (y, down, below), (x, across, beside) in product(self._links, repeat=2):
            matrix[y, x, :, place(below), place(beside)] = self._weight[:, :, down, across].T
        return _multiplier(matrix.flatten(3).flatten(0, 2), None)


def as_rows(features: Tensor) -> Tensor:
    """A row of channels for each cell."""
    return features.permute(0, 2, 3, 1).flatten(0, 2).contiguous()


def as_map(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape, -1).permute(0, 3, 1, 2)


@lru_cache(256)
def _taps(batch: int, height: int, width: int, stride: int, offsets: tuple[int, ...]) -> np.ndarray:
    """For every `stride`th cell of a map, the cells that lie at those offsets from it."""
    down, across = (np.arange(0, side, stride)[:, None] + offsets for side in (height, width))
    down, across = down[:, None, :, None], across[:, None]
    inside = (down >= 0) & (down < height) & ((across >= 0) & (across < width))
    cells = (np.arange(batch).reshape(-1, 1, 1, 1, 1) * height + down) * width + across
    return np.where(inside, cells, _OFF_THE_MAP).astype(np.int32).reshape(-1, len(offsets) ** 2)


def _gathered_product(rows: Tensor, taps: np.ndarray, multiply: Multiplier) -> Tensor:
    def product_of(some: np.ndarray) -> Tensor:
        wanted = np.zeros((len(some) + -len(some) % _ROW_STEP, some.shape[1]), some.dtype)
        wanted[: len(some)] = some.clip(min=0)
        gathered = rows.index_select(0, torch.from_numpy(wanted.ravel()))
        gathered.index_fill_(0, torch.from_numpy(np.flatnonzero(some == _OFF_THE_MAP)), 0)
        return multiply(gathered.view(len(wanted), -1))[: len(some)]

    count = _ROWS * torch.get_num_threads()
    return torch.cat([product_of(taps[at : at + count]) for at in range(0, len(taps), count)])


def _multiplier(matrix: Tensor, bias: Tensor | None) -> Multiplier:
    """oneDNN can lay a matrix out once for its kernels, but only by torch's private operators."""
    private = torch.ops.mkldnn
    try:
        packed = private._reorder_linear_weight(matrix, _ROWS)
        private._linear_pointwise(matrix[:1], packed, bias, "none", [], "")
    except (AttributeError, RuntimeError):
        return lambda rows: linear(rows, matrix, bias)
    return lambda rows: private._linear_pointwise(rows, packed, bias, "none", [], "")

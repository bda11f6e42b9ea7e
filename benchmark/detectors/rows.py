"""A backward pass that visits only the rows on which a loss depends.

A two-stage detector describes a thousand proposals an image, and an attack presses on a few.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def by_rows(function: Callable[..., Tensor], count: int, *inputs: Tensor) -> Tensor:
    """`function(wanted, *inputs)` gives those of `count` independent rows that a mask picks. This
    gives all of them, with a gradient for the inputs alone."""
    rows: Tensor = _ByRows.apply(function, count, *inputs)
    return rows


class _ByRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[..., Tensor], count: int, *inputs: Tensor) -> Tensor:
        device = inputs[0].device
        ctx.save_for_backward(*inputs)
        ctx.function = function
        ctx.precision = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )
        return function(torch.ones(count, dtype=torch.bool, device=device), *inputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        wanted = gradient.ne(0).any(dim=1)
        wanted[0] = True  # There must be one.
        inputs = [each.detach().requires_grad_() for each in ctx.saved_tensors]
        with torch.enable_grad(), torch.autocast(gradient.device.type, *ctx.precision):
            rows = ctx.function(wanted, *inputs)
        return None, None, *torch.autograd.grad(rows, inputs, gradient[wanted], allow_unused=True)

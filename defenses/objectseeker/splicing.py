"""Convolve an image that is spliced from two known ones, by computing only the seam.

A masked view is the plain image on one side of a line, and black on the other. Far from the line,
so are its feature maps. Inputs are compared and not assumed equal, so any network may run here.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad
from torch.overrides import TorchFunctionMode


class Convolution(NamedTuple):
    settings: tuple[Any, ...]
    features: Tensor
    output: Tensor


class Recording(TorchFunctionMode):
    """Keeps the layers' convolutions that run under it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Convolution] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        if _is_layer(func, args):
            self.calls.append(Convolution(_settings(args), args[0].clone(), output.clone()))
        return output


class Spliced(TorchFunctionMode):
    """For images that match `head` over the first `share` of `axis`, and `tail` over the rest."""

    def __init__(self, head: Recording, tail: Recording, axis: int, share: float) -> None:
        super().__init__()
        self._known = zip(head.calls, tail.calls, strict=False)
        self._axis, self._share = axis, share

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        known = next(self._known, ()) if _is_layer(func, args) else ()
        if known and all(_is_like(call, args) for call in known):
            return self._convolve(known, *args)
        return func(*args, **(kwargs or {}))

    def _convolve(
        self,
        known: Sequence[Convolution],
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        groups: int,
    ) -> Tensor:
        axis, (head, tail) = self._axis, known
        length, cells = features.shape[axis], head.output.shape[axis]
        cut = round(self._share * length)
        start = self._differing(features, head.features, 0, cut).min(initial=cut)
        stop = self._differing(features, tail.features, cut, length).max(initial=cut - 1) + 1
        # Cell c reads `width` inputs, from c * step - margin. Those from first to last are new.
        step, margin = stride[axis - 2], padding[axis - 2]
        width = dilation[axis - 2] * (weight.shape[axis] - 1) + 1
        first = int(np.clip((start + margin - width) // step + 1, 0, cells - 1))
        last = int(np.clip(-(-(stop + margin) // step), first + 1, cells))
        low, high = first * step - margin, (last - 1) * step - margin + width
        seam = pad(features, [0, 0] * (3 - axis) + [-low, high - length])
        across = (0, padding[1]) if axis == 2 else (padding[0], 0)
        fresh = conv2d(seam, weight, bias, stride, across, dilation, groups)
        output = torch.empty(
            (len(features), *head.output.shape[1:]),
            dtype=fresh.dtype,
            memory_format=torch.channels_last,
        )
        output.narrow(axis, 0, first).copy_(head.output.narrow(axis, 0, first))
        output.narrow(axis, first, last - first).copy_(fresh)
        output.narrow(axis, last, cells - last).copy_(tail.output.narrow(axis, last, cells - last))
        return output

    def _differing(self, features: Tensor, known: Tensor, start: int, stop: int) -> np.ndarray:
        """The places on the axis, from `start` to `stop`, at which the two differ."""
        ours, theirs = (
            maps.narrow(self._axis, start, stop - start).permute(0, 2, 3, 1).numpy()
            for maps in (features, known)
        )
        unequal = ours != theirs
        # Channels are reduced last, since NumPy is slow along a short innermost axis.
        differs = unequal.any((0, 2, 3)) if self._axis == 2 else unequal.any((0, 1)).any(1)
        return np.flatnonzero(differs) + start


def _is_layer(func: Callable[..., Any], args: Sequence[Any]) -> bool:
    """A call as `nn.Conv2d` makes it, on a float32 batch that NumPy can read, in which no cell
    reads padding alone."""
    if func is not conv2d or len(args) != 7 or torch.is_grad_enabled():
        return False
    features, weight, bias, stride, padding, dilation, _ = args
    return (
        (features.is_cpu, features.dtype, features.dim()) == (True, torch.float32, 4)
        and all(isinstance(part, nn.Parameter | None) for part in (weight, bias))
        and all(isinstance(pair, tuple) for pair in (stride, padding, dilation))
        and all(padding[i] <= dilation[i] * (weight.shape[2 + i] - 1) for i in (0, 1))
    )


def _settings(args: Sequence[Any]) -> tuple[Any, ...]:
    _, weight, bias, *geometry = args
    return id(weight), id(bias), *geometry


def _is_like(call: Convolution, args: Sequence[Any]) -> bool:
    shape, known = args[0].shape, call.features.shape
    return call.settings == _settings(args) and known[1:] == shape[1:] and known[0] in {1, shape[0]}

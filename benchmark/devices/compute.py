"""Where tensors live, and the precision that is fast there."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.core.errors import as_user_error

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


@dataclass(frozen=True)
class Compute:
    """`dtype` is for fitting and training. Scoring is always `exact`."""

    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str = "auto") -> "Compute":
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        with as_user_error(
            f"--device {device} is not usable (try cpu)", RuntimeError, AssertionError
        ):
            place = torch.zeros(1, device=device).device
        if place.type == "cuda":
            torch.cuda.set_device(place)  # It is the one that is seeded, and that "cuda" means.
        _keep_freed_memory()
        return cls(place, torch.bfloat16 if _has_fast_bfloat16(place) else torch.float32)

    @property
    def exact(self) -> "Compute":
        return Compute(self.device, torch.float32)

    def autocast(self) -> AbstractContextManager[object]:
        if self.dtype != torch.float32:
            return torch.autocast(self.device.type, self.dtype)
        return _without_tf32() if self.device.type == "cuda" else nullcontext()

    def __str__(self) -> str:
        return f"{self.device.type} {str(self.dtype).removeprefix('torch.')}"


def upload(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Copy to the device without making the host wait for it."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def _without_tf32() -> Iterator[None]:
    """By default, cuDNN rounds float32 inputs to a 10-bit mantissa.

    torch has an old switch and two new ones, and reading the old one raises unless all agree.
    """
    cudnn: Any = torch.backends.cudnn
    allowed, precisions = True, (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision)
    with suppress(RuntimeError):
        allowed = cudnn.allow_tf32
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = allowed
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = precisions


def _has_fast_bfloat16(device: torch.device) -> bool:
    """Emulated bfloat16 works everywhere, but is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def _keep_freed_memory() -> None:
    """glibc hands large blocks back to the kernel, so every step would fault them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 30)
        libc.mallopt(_M_TRIM_THRESHOLD, (1 << 31) - 1)

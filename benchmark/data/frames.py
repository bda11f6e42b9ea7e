"""Samples as tensors: decoded once, resized, and padded into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from threading import Lock

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchbench.benchmark.data.dataset import Sample, Truth
from patchbench.benchmark.devices.compute import upload

GREY = 128
STRIDE = 32
CACHE_BYTES = 1 << 30


@dataclass(frozen=True, eq=False)
class Frame:
    """A resized sample. `pixels` is uint8, 3 x H x W, and shared: do not write to it. `truth` is
    in those pixels."""

    id: str
    pixels: Tensor
    truth: Truth


class TensorCache:
    """Keeps what comes first until it is full.

    Epochs visit everything in turn, so evicting would lose each entry just before its reuse.
    """

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._capacity = self._free = capacity
        self._kept: dict[Hashable, Tensor] = {}
        self._lock = Lock()

    def clear(self) -> None:
        self._free, self._kept = self._capacity, {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._kept

    def get(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key in self._kept:
            return self._kept[key]
        tensor = make()
        with self._lock:
            if tensor.nbytes <= self._free and key not in self._kept:
                self._free -= tensor.nbytes
                self._kept[key] = tensor
        return tensor


class Frames:
    """Turns samples into frames, and remembers up to `capacity` bytes of them."""

    def __init__(self, capacity: int = CACHE_BYTES) -> None:
        self._cache = TensorCache(capacity)

    def load(self, sample: Sample, long_side: int) -> Frame:
        width, height = sample.resized(long_side)

        def decode() -> Tensor:
            return from_picture(sample.open().resize((width, height), Image.Resampling.BILINEAR))

        pixels = self._cache.get((sample.picture, long_side), decode)
        truth = sample.truth.scaled(width / sample.width, height / sample.height)
        return Frame(sample.id, pixels, truth)

    def load_all(self, samples: Sequence[Sample], long_side: int) -> list[Frame]:
        """A frame for each sample, resized so that its longer side is `long_side`."""
        load = partial(self.load, long_side=long_side)
        if all((sample.picture, long_side) in self._cache for sample in samples):
            return list(map(load, samples))
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # Decoding lets go of the GIL.
            return list(pool.map(load, samples))


def by_shape(samples: Sequence[Sample], long_side: int) -> list[list[Sample]]:
    """Groups that pad to one shape. In their batches, no image's padding depends on another's."""
    groups: dict[tuple[int, ...], list[Sample]] = defaultdict(list)
    for sample in samples:
        groups[padded_size(sample, long_side)].append(sample)
    return list(groups.values())


def padded_size(sample: Sample, long_side: int) -> tuple[int, ...]:
    return tuple(map(_padded, sample.resized(long_side)))


def draw_batch(groups: list[list[Sample]], size: int, rng: np.random.Generator) -> list[Sample]:
    """A batch from one of the groups of `by_shape`, with every sample as likely as any other."""
    total = sum(map(len, groups))
    group = groups[rng.choice(len(groups), p=[len(group) / total for group in groups])]
    return [group[i] for i in rng.choice(len(group), size, replace=len(group) < size)]


def stack(frames: Sequence[Frame], device: torch.device, at_least: int = 1) -> Tensor:
    """A float batch, padded with grey on the right and below up to a multiple of 32."""
    return to_floats(stack_bytes(frames, at_least), device)


def stack_bytes(frames: Sequence[Frame], at_least: int = 1) -> Tensor:
    height, width = (
        _padded(max(at_least, *(frame.pixels.shape[axis] for frame in frames))) for axis in (1, 2)
    )
    batch = torch.full((len(frames), height, width, 3), GREY, dtype=torch.uint8).permute(0, 3, 1, 2)
    for image, frame in zip(batch, frames, strict=True):
        image[:, : frame.pixels.shape[1], : frame.pixels.shape[2]] = frame.pixels
    return batch


def to_floats(images: Tensor, device: torch.device) -> Tensor:
    return upload(images, device).float().div_(255)


def to_bytes(images: Tensor) -> Tensor:
    return images.detach().mul(255).round_().to(torch.uint8)


def from_picture(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_picture(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).numpy(force=True))


def _padded(length: int) -> int:
    return -(-length // STRIDE) * STRIDE

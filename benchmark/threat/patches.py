"""Patches as the harness accepts them: checked, in 8 bits, and stored as PNG."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from scipy.ndimage import distance_transform_edt
from torch import Tensor

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import bytes_digest, digest
from patchbench.benchmark.core.limits import PATCH_ASPECT
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.files import open_patch
from patchbench.benchmark.data.frames import from_picture, to_bytes, to_picture
from patchbench.benchmark.threat.placement import SQUARES


class BySize(NamedTuple):
    """A patch for each size of person. The wearer knows how far away the camera is."""

    far: Tensor
    middle: Tensor
    near: Tensor


class OneEach(tuple[Tensor, ...]):
    """A picture for each of one image's patches, in the order of its footprint's spans."""


Patch = Tensor | BySize  # A tensor is 3 x H x W. A fourth channel is alpha: its outline.
# What a dataset's images wear: one of these patches at random, or their own, by their ids.
Worn = Sequence[Patch] | Mapping[str, OneEach]


def for_each_size(patch: Patch) -> BySize:
    return patch if isinstance(patch, BySize) else BySize(patch, patch, patch)


def aspects_of(patch: Patch | OneEach) -> Sequence[float]:
    """Its height over its width, for each size of person."""
    if isinstance(patch, OneEach):
        return SQUARES
    return tuple(each.shape[1] / each.shape[2] for each in for_each_size(patch))


def flattened(patches: Sequence[Patch]) -> list[Tensor]:
    return [one for patch in patches for one in (patch if isinstance(patch, BySize) else [patch])]


def accepted(patch: object, maker: str) -> Patch:
    """Refuse what could not be printed, and round the rest to 8 bits."""
    if isinstance(patch, BySize):
        return BySize(*(accepted_picture(one, maker) for one in patch))
    return accepted_picture(patch, maker)


def accepted_picture(patch: object, maker: str) -> Tensor:
    if not isinstance(patch, Tensor) or not patch.is_floating_point():
        raise UserError(f"{maker} must give a float tensor as its patch.")
    shape = tuple(patch.shape)
    if len(shape) != 3 or shape[0] not in {3, 4} or not patch.numel():
        raise UserError(f"{maker} gave a patch of shape {shape}, not 3 x H x W, or 4 with alpha.")
    if max(shape[1:]) > PATCH_ASPECT * min(shape[1:]):
        raise UserError(
            f"{maker} gave a patch of shape {shape}. One side may be at most {PATCH_ASPECT} times "
            "the other."
        )
    if not ((patch >= 0) & (patch <= 1)).all():
        raise UserError(f"{maker} gave a patch with NaN, or values outside [0, 1].")
    rounded = to_bytes(patch.float()).cpu().contiguous() / 255
    return rounded if (rounded[3:] < 1).any() else rounded[:3]


def patch_fingerprint(patches: Worn) -> str | None:
    def of(patch: Patch | OneEach) -> object:
        if not isinstance(patch, Tensor):
            return list(map(of, patch))
        pixels, (_, height, width) = bytes_digest(to_bytes(patch).numpy().tobytes()), patch.shape
        return pixels if height == width else [pixels, height, width]

    each = patches.values() if isinstance(patches, Mapping) else patches
    return digest(list(map(of, each))) if patches else None


def save_patch(patch: Patch, path: Path) -> None:
    """Of a patch for each size, `path` gets the near one, and the others lie beside it."""
    files = zip(_files(path), patch, strict=True) if isinstance(patch, BySize) else [(path, patch)]
    for file, pixels in files:
        encoded = io.BytesIO()
        to_picture(to_bytes(pixels)).save(encoded, "PNG")
        write_atomically(file, encoded.getvalue())


def load_patch(path: Path) -> Tensor:
    return from_picture(open_patch(path)).contiguous() / 255


def read_picture(path: Path) -> Tensor:
    """A user's file. Editors leave any colour under what is transparent, and sampling would blend
    it into the outline, so it gives way to the nearest that shows."""
    patch = load_patch(path)
    if len(patch) > 3:
        nearest = distance_transform_edt(patch[3] == 0, return_distances=False, return_indices=True)
        patch[:3] = patch[:3, *torch.from_numpy(nearest)]
    return patch


def load_saved(path: Path) -> Patch:
    """All that `save_patch` wrote."""
    files = _files(path)
    return BySize(*map(load_patch, files)) if files[0].exists() else load_patch(path)


def _files(path: Path) -> list[Path]:
    return [*(path.with_stem(f"{path.stem}-{size}") for size in BySize._fields[:-1]), path]

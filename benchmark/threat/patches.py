"""Patches as the harness accepts them: checked, in 8 bits, and stored as PNG."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import bytes_digest, digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.files import open_patch
from patchbench.benchmark.data.frames import from_picture, to_bytes, to_picture


class BySize(NamedTuple):
    """A patch for each size of person. The wearer knows how far away the camera is."""

    far: Tensor
    middle: Tensor
    near: Tensor


Patch = Tensor | BySize  # A tensor is 3 x N x N. A fourth channel is alpha: its outline.


def for_each_size(patch: Patch) -> BySize:
    return patch if isinstance(patch, BySize) else BySize(patch, patch, patch)


def flattened(patches: Sequence[Patch]) -> list[Tensor]:
    return [one for patch in patches for one in (patch if isinstance(patch, BySize) else [patch])]


def accepted(patch: object, maker: str) -> Patch:
    """Refuse what could not be printed, and round the rest to 8 bits."""
    if isinstance(patch, BySize):
        return BySize(*(_accepted(one, maker) for one in patch))
    return _accepted(patch, maker)


def _accepted(patch: object, maker: str) -> Tensor:
    if not isinstance(patch, Tensor) or not patch.is_floating_point():
        raise UserError(f"{maker} must give a float tensor as its patch.")
    if patch.dim() != 3 or len(patch) not in {3, 4} or not 0 < patch.shape[1] == patch.shape[2]:
        raise UserError(
            f"{maker} gave a patch of shape {tuple(patch.shape)}, not 3 x N x N, or 4 with alpha."
        )
    if not ((patch >= 0) & (patch <= 1)).all():
        raise UserError(f"{maker} gave a patch with NaN, or values outside [0, 1].")
    rounded = to_bytes(patch.float()).cpu().contiguous() / 255
    return rounded if (rounded[3:] < 1).any() else rounded[:3]


def patch_fingerprint(patches: Sequence[Patch]) -> str | None:
    def of(patch: Patch) -> object:
        if isinstance(patch, BySize):
            return list(map(of, patch))
        return bytes_digest(to_bytes(patch).numpy().tobytes())

    return digest(list(map(of, patches))) if patches else None


def save_patch(patch: Patch, path: Path) -> None:
    """Of a patch for each size, `path` gets the near one, and the others lie beside it."""
    files = zip(_files(path), patch, strict=True) if isinstance(patch, BySize) else [(path, patch)]
    for file, pixels in files:
        encoded = io.BytesIO()
        to_picture(to_bytes(pixels)).save(encoded, "PNG")
        write_atomically(file, encoded.getvalue())


def load_patch(path: Path) -> Tensor:
    return from_picture(open_patch(path)).contiguous() / 255


def load_saved(path: Path) -> Patch:
    """All that `save_patch` wrote."""
    files = _files(path)
    return BySize(*map(load_patch, files)) if files[0].exists() else load_patch(path)


def _files(path: Path) -> list[Path]:
    return [*(path.with_stem(f"{path.stem}-{size}") for size in BySize._fields[:-1]), path]

"""Patches as the harness accepts them: checked, in 8 bits, and stored as PNG."""

import io
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import bytes_digest, digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.files import open_patch
from patchbench.benchmark.data.frames import from_picture, to_bytes, to_picture


def accepted(patch: object, maker: str) -> Tensor:
    """Refuse what could not be printed, and round the rest to 8 bits."""
    if not isinstance(patch, Tensor) or not patch.is_floating_point():
        raise UserError(f"{maker} must give a float tensor as its patch.")
    if patch.dim() != 3 or len(patch) != 3 or not 0 < patch.shape[1] == patch.shape[2]:
        raise UserError(f"{maker} gave a patch of shape {tuple(patch.shape)}, not 3 x N x N.")
    if not ((patch >= 0) & (patch <= 1)).all():
        raise UserError(f"{maker} gave a patch with NaN, or values outside [0, 1].")
    return to_bytes(patch.float()).cpu().contiguous() / 255


def patch_fingerprint(patches: Sequence[Tensor]) -> str | None:
    return (
        digest([bytes_digest(to_bytes(patch).numpy().tobytes()) for patch in patches])
        if patches
        else None
    )


def save_patch(patch: Tensor, path: Path) -> None:
    encoded = io.BytesIO()
    to_picture(to_bytes(patch)).save(encoded, "PNG")
    write_atomically(path, encoded.getvalue())


def load_patch(path: Path) -> Tensor:
    return from_picture(open_patch(path)).contiguous() / 255

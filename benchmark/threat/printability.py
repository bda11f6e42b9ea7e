"""The losses that keep a patch printable: J_nps and J_tv."""

import itertools
import re
from pathlib import Path

import torch
from torch import Tensor

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.limits import SETTINGS_BYTES, read_text
from patchbench.benchmark.data.formats.comments import uncommented

_PAPER = 0.94
# The share of red, green and blue that solid cyan, magenta and yellow ink each let through.
_INKS = ((0.12, 0.66, 0.92), (0.90, 0.14, 0.55), (0.99, 0.93, 0.14))
_GREYS = (0.08, 0.35, 0.65)
_MAX_COLOURS = 4096
_DISTANCES_AT_ONCE = 1 << 24  # All of them, for the largest patch and palette, would be 64 GiB.


def load_palette(file: str | None) -> Tensor:
    return _read_palette(Path(file)) if file else _default_palette()


def threat_key(threat: Threat) -> dict[str, object]:
    """The threat model, with its palette's colours standing in for the file's name."""
    colours = load_palette(threat.palette).mul(10_000).round().int().tolist()
    return threat.identity() | {"palette": digest(colours)}


def _default_palette() -> Tensor:
    """30 colours: three inks at none, half and full cover on white paper, and three greys."""
    covers = torch.tensor(list(itertools.product((0, 0.5, 1), repeat=3)))
    mixed = _PAPER * (1 - covers[:, :, None] * (1 - torch.tensor(_INKS))).prod(dim=1)
    return torch.cat([mixed, torch.tensor(_GREYS)[:, None].expand(-1, 3)])


def _read_palette(path: Path) -> Tensor:
    """One colour a line: red, green and blue, all from 0 to 1 or all whole numbers to 255."""
    with as_user_error(path):
        lines = read_text(path, SETTINGS_BYTES).splitlines()
    rows = []
    for number, line in enumerate(lines, 1):
        with as_user_error(f"{path}, line {number}"):
            fields = re.findall(r'[^\s,;"]+', uncommented(line))
            if len(fields) not in {0, 3}:
                raise ValueError("expected red, green and blue, such as 0.8,0.25,0.1")
            rows += [[float(field) for field in fields]] if fields else []
    if not 0 < len(rows) <= _MAX_COLOURS:
        raise UserError(f"{path} holds {len(rows)} colours. Give 1 to {_MAX_COLOURS}.")
    palette = torch.tensor(rows)
    if palette.max() > 1 and palette.equal(palette.round()):
        palette /= 255
    if not ((palette >= 0) & (palette <= 1)).all():
        raise UserError(f"{path}: values must all be from 0 to 1, or all whole numbers to 255.")
    return palette


def nearest_colours(patch: Tensor, palette: Tensor) -> Tensor:
    parts = patch.detach().flatten(1).T.split(_DISTANCES_AT_ONCE // len(palette))
    squares = palette.square().sum(1)
    nearest = [torch.addmm(squares, pixels, palette.T, alpha=-2).argmin(1) for pixels in parts]
    return palette[torch.cat(nearest)].T.reshape(patch.shape)


def non_printability(patch: Tensor, palette: Tensor) -> Tensor:
    distances: Tensor = torch.linalg.vector_norm(patch - nearest_colours(patch, palette), dim=0)
    return distances.sum() / patch.numel()


def total_variation(patch: Tensor) -> Tensor:
    return (patch.diff(dim=1).abs().sum() + patch.diff(dim=2).abs().sum()) / patch.numel()

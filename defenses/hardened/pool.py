"""The patches that training draws on, which go on adapting to the detector.

After Metzen et al.'s meta adversarial training (2021): each use takes a few steps on a copy, and
moves the stored patch part of the way there. A few live patches are used as often as an attacker's
would be, so that they get as strong. Each soon retires among the rest, and starts afresh.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import roi_align

from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.adaptive.starts import resized
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.devices.compute import upload
from patchbench.defenses.hardened.places import Places

SIDE = 64
ROUTES = (
    Route(),
    Route(move=True, false=0.5),
    Route(move=True, false=1.2),
    Route(move=True, false=1, hide=0.2),
)
_SIDE_BOUNDS = 26, 42  # In the image, between the patches of far, middle and near people.
_SIZES = len(_SIDE_BOUNDS) + 1
_KINDS = len(ROUTES) * _SIZES
_GENERATIONS = 32  # Of each kind. The first is the live one.
_SOURCES = 0.4, 0.3, 0.1, 0.2  # Live, retired, cut from a photograph, and from `adaptive`.
_LIFETIME = 120
_PULL = 0.5


class Drawn(NamedTuple):
    """A picture for each place, its route, and its slot in the pool or -1."""

    pictures: Tensor
    routes: np.ndarray
    slots: np.ndarray


class Pool(nn.Module):
    """A slot's number says which size of person, and which route, its patch is for."""

    patches: Tensor
    fed: Tensor

    def __init__(self, seed: int) -> None:
        super().__init__()
        rng, count = stream("pool", seed), _GENERATIONS * _KINDS
        blotches = (rng.random((3, *[2 ** (slot % 7)] * 2), np.float32) for slot in range(count))
        patches = torch.stack([resized(torch.from_numpy(each), SIDE) for each in blotches])
        contrast = torch.from_numpy(rng.random((count, 1, 1, 1), np.float32) ** 2)
        self.register_buffer("patches", 0.5 + contrast * (patches - 0.5))
        self.register_buffer("fed", torch.zeros(0, 3, SIDE, SIDE))

    def feed(self, patches: Sequence[Sequence[Tensor]]) -> None:
        """Keep these as they are: as many for each size of person."""
        new = [resized(patch[:3], SIDE) for sizes in zip(*patches, strict=True) for patch in sizes]
        self.fed = torch.cat([self.fed, torch.stack(new).to(self.fed)])

    def draw(self, places: Places, images: Tensor, rng: np.random.Generator) -> Drawn:
        count, fed = len(places.image), len(self.fed) // _SIZES
        size = np.digitize(places.sides.mean(1), _SIDE_BOUNDS)
        routes = rng.integers(len(ROUTES), size=count)
        shares = np.multiply(_SOURCES, [1, 1, 1, fed > 0])
        source = rng.choice(len(shares), count, p=shares / shares.sum())
        generation = np.where(source == 0, 0, rng.integers(1, _GENERATIONS, count))
        slots = generation * _KINDS + size * len(ROUTES) + routes

        cuttings = _cuttings(places, images, rng)
        self._renew(cuttings, rng)
        shelves = self.patches, cuttings, self.fed
        cut = len(self.patches) + rng.integers(len(cuttings), size=count)
        given = (
            len(self.patches) + len(cuttings) + size + _SIZES * rng.integers(fed or 1, size=count)
        )
        chosen = upload(np.choose(source, [slots, slots, cut, given]), images.device)
        return Drawn(torch.cat(shelves)[chosen], routes, np.where(source < 2, slots, -1))

    def pull(self, slots: np.ndarray, moves: Tensor) -> None:
        """Move each slot's patch towards where its copies went."""
        kept = slots.clip(min=0)
        uses = np.bincount(kept, slots >= 0)[kept]
        shares = upload((_PULL * (slots >= 0) / uses.clip(min=1)).astype(np.float32), moves.device)
        self.patches.index_add_(0, upload(kept, moves.device), moves * shares.view(-1, 1, 1, 1))
        self.patches.clamp_(0, 1)

    def _renew(self, cuttings: Tensor, rng: np.random.Generator) -> None:
        for kind in np.flatnonzero(rng.random(_KINDS) < 1 / _LIFETIME).tolist():
            retired = kind + _KINDS * int(rng.integers(1, _GENERATIONS))
            starts = self.patches[retired].clone(), cuttings[kind % len(cuttings)], 0.5
            self.patches[retired] = self.patches[kind]
            self.patches[kind] = starts[rng.choice(len(starts), p=(0.45, 0.4, 0.15))]


def _cuttings(places: Places, images: Tensor, rng: np.random.Generator) -> Tensor:
    """Squares of the photographs: pictures of people, whole or in part, and of anything else."""
    rows = rng.integers(len(places.image), size=_KINDS)
    boxes, is_person = places.wearer[rows], places.on_target[rows, None]
    heights = boxes[:, 3:] - boxes[:, 1:2]
    side = np.where(is_person, heights, 2 * places.sides[rows, :1]) * rng.uniform(
        0.4, 1.1, (_KINDS, 1)
    )
    heads = np.column_stack([boxes[:, ::2].mean(1), boxes[:, 1]]) - side * [0.5, 0.05]
    corner = np.where(is_person, heads, places.centre[rows] - side / 2)
    regions = np.column_stack([places.image[rows], corner, corner + side]).astype(np.float32)
    cut: Tensor = roi_align(images, upload(regions, images.device), SIDE, sampling_ratio=2)
    return cut

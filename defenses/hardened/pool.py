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
from patchbench.benchmark.threat.patches import Patch, for_each_size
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
_GENERATIONS = 16  # Of each kind. The first is the live one.
_SOURCES = 0.45, 0.4, 0.15  # Live, retired, and cut from a photograph.
_BLOTCHES = 0.15  # The share of slots that start as these, and not as a known patch.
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

    def __init__(self, known: Sequence[Patch], seed: int) -> None:
        super().__init__()
        rng = stream("pool", seed)

        def start(slot: int) -> Tensor:
            if rng.random() < _BLOTCHES:
                blotches = rng.random((3, *[2 ** (slot % 7)] * 2), np.float32)
                return 0.5 + rng.random() * (torch.from_numpy(blotches) - 0.5)
            return for_each_size(known[int(rng.integers(len(known)))])[
                slot % _KINDS // len(ROUTES)
            ][:3]

        starts = [resized(start(slot), SIDE) for slot in range(_GENERATIONS * _KINDS)]
        self.register_buffer("patches", torch.stack(starts))

    def draw(self, places: Places, images: Tensor, rng: np.random.Generator) -> Drawn:
        count, size = len(places.image), np.digitize(places.sides.mean(1), _SIDE_BOUNDS)
        routes = rng.integers(len(ROUTES), size=count)
        source = rng.choice(len(_SOURCES), count, p=_SOURCES)
        generation = np.where(source == 0, 0, rng.integers(1, _GENERATIONS, count))
        slots = generation * _KINDS + size * len(ROUTES) + routes

        cuttings = _cuttings(places, images, rng)
        self._renew(cuttings, rng)
        cut = len(self.patches) + rng.integers(len(cuttings), size=count)
        chosen = upload(np.where(source < 2, slots, cut), images.device)
        pictures = torch.cat([self.patches, cuttings])[chosen]
        return Drawn(pictures, routes, np.where(source < 2, slots, -1))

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
            self.patches[kind] = starts[rng.choice(len(starts), p=(0.6, 0.3, 0.1))]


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

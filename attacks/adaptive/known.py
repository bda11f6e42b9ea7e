"""Attacks that fit nothing, and take the bank's strongest patch for each size of person."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from patchbench.attacks.adaptive.bank import Entry, read_bank, read_results
from patchbench.benchmark.data.boxes import SIZES
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.methods.same_order import sharing_with_undefended
from patchbench.benchmark.methods.tallies import Tally, strongest_first, tallied
from patchbench.benchmark.methods.unlabelled import unlabelled_people
from patchbench.benchmark.threat.patches import BySize, Patch, for_each_size

LEADERS = 3
# In each round, this many patches of each size are scored on this many more images.
_ROUNDS = (None, 16), (16, 16), (6, 48), (LEADERS, 80)
JUDGING_IMAGES = sum(images for _, images in _ROUNDS)
_TRANSPARENT = torch.zeros(4, 2, 2)


class Known(Attack):
    """With `results`, the patches of the cells under that folder stand in for the bank."""

    version = 2
    hiding_only = False

    def __init__(self, results: Path | None = None) -> None:
        self._bank = read_results(results) if results else read_bank()

    def fit(self, victim: Victim, context: Context) -> Patches:
        def choose(victim: Victim) -> Patches:
            best = leaders(self._bank, victim.defended, context, self.hiding_only)
            return Patches([_worn([entries[0] for entries in best])])

        return sharing_with_undefended(choose, victim, context)


class Hiding(Known):
    """For a board's recall. The patch that leaves the lowest AP may do it by false people, and
    leave the real ones in plain sight."""

    hiding_only = True


def leaders(
    bank: Sequence[Entry], defended: Detector, context: Context, hiding_only: bool = False
) -> list[list[Entry]]:
    """For each size, the entries that leave the lowest AP, strongest first."""
    pools, seen = [[(entry, Tally()) for entry in bank] for _ in SIZES], 0
    for count, more in _ROUNDS:
        pools = [pool[:count] for pool in pools]
        if not (images := judging_images(context, seen, seen + more)).samples:
            continue
        worn = [_worn([entry for entry, _ in row]) for row in zip(*pools, strict=True)]
        tallies, seen = judge(worn, defended, images, context, hiding_only=hiding_only), seen + more
        pools = [
            [
                (entry, so_far + new[size])
                for (entry, so_far), new in zip(pool, tallies, strict=True)
            ]
            for size, pool in enumerate(pools)
        ]
        orders = strongest_first([[t for _, t in pool] for pool in pools], context.suite.scoring)
        pools = [[pool[i] for i in order] for pool, order in zip(pools, orders, strict=True)]
    return [[entry for entry, _ in pool] for pool in pools]


def judge(
    patches: Sequence[Patch],
    defended: Detector,
    images: Dataset,
    context: Context,
    exact: bool = False,
    hiding_only: bool = False,
) -> list[list[Tally]]:
    """Their tallies on some of the judging images, as if those were labelled in full. With
    `hiding_only`, each has the false boxes of the clean images, and not its own."""
    unlabelled = unlabelled_people(defended, judging_images(context, 0, JUDGING_IMAGES), context)
    given = defended, images, context, exact, unlabelled
    tallies = tallied(patches, *given)
    if not hiding_only:
        return tallies
    (clean,) = tallied([_TRANSPARENT], *given)
    return [
        [replace(own, false=plain.false) for own, plain in zip(sizes, clean, strict=True)]
        for sizes in tallies
    ]


def judging_images(context: Context, start: int, stop: int) -> Dataset:
    """Some of I0's images with people, in an order that has the held-out ones first."""
    parts = (part.showing(context.suite.threat.target) for part in context.i0.parts()[::-1])
    ordered = [sample for part in parts for sample in part.shuffled("judging")]
    return replace(context.i0, samples=ordered[start:stop])


def _worn(entries: Sequence[Entry]) -> BySize:
    return BySize(*(for_each_size(entry.patch)[size] for size, entry in enumerate(entries)))

"""What a patch does to the people of each size, so that a patch can be chosen for each.

Every false box is put down to the patch nearest to it. A tally for far people from one trial, and
one for near people from another, then add up to about the AP of wearing each where it belongs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter
from torch import Tensor

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.provenance import code_digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.boxes import SIZES, iou, size_of
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import detect_all, evaluation_key, scored_footprint
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.methods.unlabelled import Unlabelled
from patchbench.benchmark.scoring.metrics import average_precision, matched
from patchbench.benchmark.threat.patches import Patch, patch_fingerprint

_SWEEPS = 3
_IMAGES = 128


@dataclass(frozen=True)
class Tally:
    """Each person's score, or -1 if they were lost, and the scores of the false boxes."""

    people: tuple[float, ...] = ()
    false: tuple[float, ...] = ()

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.people + other.people, self.false + other.false)

    @cached_property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.people), np.array(self.false)


_STORED = TypeAdapter(list[list[Tally]])


def joint_ap(tallies: Sequence[Tally], scoring: Scoring) -> float:
    people, false = map(np.concatenate, zip(*(tally.arrays for tally in tallies), strict=True))
    return average_precision(people, false, scoring.ap_rule)


def strongest_first(pools: Sequence[Sequence[Tally]], scoring: Scoring) -> list[list[int]]:
    """For each size, the order of its tallies by the AP that they leave beside the other sizes'
    best. Those depend on each other, so it starts from the best three that were worn together, and
    goes round a few times."""
    together = [joint_ap(worn, scoring) for worn in zip(*pools, strict=True)]
    orders = [np.argsort(together).tolist() for _ in pools]
    for _ in range(_SWEEPS):
        for size, pool in enumerate(pools):
            others = [pools[s][orders[s][0]] for s in range(len(pools)) if s != size]
            aps = [joint_ap([tally, *others], scoring) for tally in pool]
            # All tie for a size that the images lack, so there the other sizes decide.
            orders[size] = np.lexsort((together, aps)).tolist()
    return orders


def by_strength(
    patches: Sequence[Tensor], judges: Sequence[Detector], context: Context, images: int = _IMAGES
) -> list[int]:
    """Their order by the mean AP that each leaves on a part of I0 when everyone wears it."""
    given, scoring = (context.i0.pick(images, "selection"), context), context.suite.scoring
    aps = [[joint_ap(t, scoring) for t in tallied(patches, j, *given, False)] for j in judges]
    order: list[int] = np.argsort(np.mean(aps, axis=0), kind="stable").tolist()
    return order


def tallied(
    patches: Sequence[Patch],
    detector: Detector,
    images: Dataset,
    context: Context,
    exact: bool,
    unlabelled: Unlabelled | None = None,
) -> list[list[Tally]]:
    """For each patch, a tally for each size, through the real defense. Unless it must be `exact`,
    the defense runs in the precision that it is attacked in. Boxes on `unlabelled` people
    are left out."""
    compute = context.compute.exact if exact else detector.precision(context.compute)
    suite, target = context.suite, context.suite.threat.target

    excused = [(unlabelled or {}).get(sample.id, []) for sample in images.samples]

    def make(folder: Path) -> None:
        frozen, side = detector.frozen(compute), suite.scoring.image_size
        frames = context.frames.load_all(images.samples, side)
        footprints = [scored_footprint(frame, context) for frame in frames]

        def tally(patch: Patch) -> list[Tally]:
            found = detect_all(frozen, images, [patch], context, shown=False, compute=compute)
            sums = [Tally() for _ in SIZES]
            for frame, worn, boxes, others in zip(
                frames, footprints, found.detections, excused, strict=True
            ):
                people, false = matched(frame.truth, boxes, target, suite.scoring)
                overlaps = iou(false.boxes, np.reshape(others, (-1, 4)))
                false = false[(overlaps < suite.scoring.match_iou).all(axis=1)]
                sizes = size_of(frame.truth.counted(target), side)
                blamed = _nearest(false.boxes, worn.windows, [span.size for span in worn.spans])
                for size in range(len(SIZES)):
                    parts = people[sizes == size], false.scores[blamed == size]
                    sums[size] += Tally(*(tuple(part.tolist()) for part in parts))
            return sums

        distinct = {patch_fingerprint([patch]): patch for patch in patches}
        shown = track(distinct.items(), "Comparing patches", len(distinct))
        made = {name: tally(patch) for name, patch in shown}
        ordered = [made[patch_fingerprint([patch])] for patch in patches]
        write_atomically(folder / "tallies.json", _STORED.dump_json(ordered))

    key = evaluation_key(detector, images, patches, context)
    key |= {"code": code_digest(__name__), "compute": str(compute), "unlabelled": excused}
    cost = Cost.of_scoring(len(patches) * len(images.samples), exact)
    if folder := context.fetch("selections", key, make, cost):
        return _STORED.validate_json((folder / "tallies.json").read_bytes())
    return [[Tally() for _ in SIZES] for _ in patches]


def _nearest(boxes: np.ndarray, windows: Sequence[object], sizes: list[int]) -> np.ndarray:
    """The size of person whose patch is nearest to each box."""
    if not windows:
        return np.zeros(len(boxes))
    centres = [(b[:, :2] + b[:, 2:]) / 2 for b in (boxes, np.array(windows))]
    distances = np.linalg.norm(centres[0][:, None] - centres[1], axis=2)
    nearest: np.ndarray = np.array(sizes)[distances.argmin(axis=1)]
    return nearest

"""A random search that uses final detections and no gradient, as a cross-check on the others.

Like Square Attack (Andriushchenko et al., 2020), it repaints ever smaller squares in corner
colours, and keeps each change that helps.
"""

import math
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.methods.evaluation import detect_all
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.optim.checkpoint import Checkpoint
from patchbench.benchmark.scoring.metrics import object_scores

_IMAGES = 8
_STEPS_PER_TRY = 4  # So that a search takes about as long as a gradient attack.
_SIDE = 16


class Search(Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        search = partial(_search, victim.defended, context)
        cost = Cost.of_scoring(_IMAGES * _tries(context))
        return Patches([context.find_patch(victim.defended, "search", search, cost)])


def _tries(context: Context) -> int:
    return math.ceil(context.suite.fitting.steps / _STEPS_PER_TRY)


def _search(detector: Detector, context: Context, folder: Path) -> Tensor:
    frozen, tries = detector.frozen(context.compute.exact), _tries(context)
    images = context.i0.showing(context.suite.threat.target).pick(_IMAGES, "search")
    best, lowest = torch.full((3, _SIDE, _SIDE), 0.5), torch.tensor(math.inf)
    for number in Checkpoint(folder, {"best": best, "lowest": lowest}).steps(tries, "Searching"):
        rng, tried = stream("search", context.seed, number), best.clone()
        side = math.ceil(_SIDE / 2 * (1 - number / tries) ** 2)
        top, left = rng.integers(0, _SIDE - side + 1, 2)
        tried[:, top : top + side, left : left + side] = torch.tensor(rng.integers(0, 2, (3, 1, 1)))
        if (loss := _visibility(frozen, images, tried, context)) <= lowest:
            best.copy_(tried)
            lowest.fill_(loss)
    return best


def _visibility(frozen: Detector, images: Dataset, patch: Tensor, context: Context) -> float:
    """The sum, over people, of the score of the surest box that would count for each."""
    result, suite = detect_all(frozen, images, [patch], context, shown=False), context.suite
    scores = object_scores(result.truths, result.detections, suite.threat.target, suite.scoring)
    return float(scores.clip(min=0).sum())

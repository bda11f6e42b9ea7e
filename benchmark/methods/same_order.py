"""A defense that changes only the values of its scores meets the very patches that none does.

The adaptive attack's loss rests on the order of scores anyway. But fitting magnifies every
rounding, so such a defense would still get a run of its own, and a draw at the attack's luck.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from patchbench.benchmark.core.provenance import code_digest, model_key
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.evaluation import evaluate, evaluation_key
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.threat.patches import Patch
from patchbench.benchmark.threat.probe_scenes import probe_patch

_GLANCE, _THOROUGH = 2, 32
_BOXES_AN_IMAGE = 4


def sharing_with_undefended(
    attack: Callable[[Victim], Patches], victim: Victim, context: Context
) -> Patches:
    """The undefended detector's patches serve if, under them, the defense gives the same boxes in
    the same order."""
    defends = victim.defended is not victim.undefended
    order_only = not context.suite.scoring.score_floor
    if defends and order_only and _same_order(victim, [probe_patch()], _GLANCE, context):
        made = attack(Victim(victim.undefended, victim.undefended))
        if _same_order(victim, made.pixels, _THOROUGH, context):
            return made
    return attack(victim)


def _same_order(victim: Victim, patches: Sequence[Patch], count: int, context: Context) -> bool:
    images = context.i0.showing(context.suite.threat.target).pick(count, "same order")

    def make(folder: Path) -> None:
        one, other = (_surest(d, images, patches, context) for d in vars(victim).values())
        same = one.shape == other.shape and np.allclose(one, other, atol=0.05)
        write_atomically(folder / "same.json", json.dumps(same).encode())

    key = evaluation_key(victim.defended, images, patches, context)
    key |= {"code": code_digest(__name__), "undefended": model_key(victim.undefended)}
    folder = context.fetch("selections", key, make, Cost.of_scoring(2 * len(images.samples)))
    return bool(folder and json.loads((folder / "same.json").read_bytes()))


def _surest(
    detector: Detector, images: Dataset, patches: Sequence[Patch], context: Context
) -> np.ndarray:
    """The target's best boxes over all the images, in order."""
    found = Detections.joined(evaluate(detector, images, patches, context, shown=False).detections)
    return found.best(_BOXES_AN_IMAGE * len(images.samples), context.suite.threat.target).boxes

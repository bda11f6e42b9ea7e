"""The adaptive attack: one frozen recipe, with nothing to tune.

Short runs from different starts, and with different losses, compete on held-out images. The
winner then gets most of the budget. Changing anything here means raising `VERSION`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from patchbench.attacks.thys import Transfer
from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Setup, Victim
from patchbench.benchmark.methods.gradient_attack import GradientAttack
from patchbench.benchmark.methods.selection import strongest
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.optim import losses
from patchbench.benchmark.optim.losses import Objective, Targets
from patchbench.benchmark.threat.placement import PATCH_CLASS

VERSION = 1

_TRIALS, _FINALISTS = 4, 3
_TRIAL_SHARE = 0.15  # Of the suite's steps, all of which the final run gets.
_TRIAL_RATE, _FINAL_RATE = 0.15, 0.1
_SIDE = 48
_CLASS_WEIGHT = 0.3
_FIRST_RUN = 10_000  # Clear of the runs that defenses are trained on.


def evading(weight: float) -> Objective:
    def loss(found: Candidates, targets: Targets) -> Tensor:
        hiding = losses.per_person_loss(found, targets)
        return hiding if found.evasion is None else hiding + weight * found.evasion

    return Objective(f"adaptive {VERSION}: hide, and evade x {weight}", loss)


_HIDE, _EVADE, _EVADE_HARD = map(evading, (0.0, 0.3, 1.5))


def _suppress(found: Candidates, targets: Targets) -> Tensor:
    """Hide the patch as well as the person."""
    assert targets.patch_index is not None
    patches = losses.soft_maximum(found.score_logits(targets.patch_index))
    return _EVADE.loss(found, targets) + _CLASS_WEIGHT * losses.presence(patches)


def _abuse(found: Candidates, targets: Targets) -> Tensor:
    """Have the person's own box called a patch."""
    logits, places = losses.covering(found, targets)
    as_patch = found.class_log_probabilities[..., targets.patch_index][places]
    return (
        _EVADE.loss(found, targets)
        - _CLASS_WEIGHT * (logits.detach().softmax(1) * as_patch).sum(1).mean()
    )


_SUPPRESS = Objective(f"adaptive {VERSION}: suppress the patch class", _suppress)
_ABUSE = Objective(f"adaptive {VERSION}: abuse the patch class", _abuse)


class Adaptive(GradientAttack):
    version = VERSION

    def needs(self, setup: Setup) -> Sequence[Step]:
        return Transfer().needs(setup)

    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        transfer = Transfer().against(victim.undefended, context)
        (transferred,) = transfer.pixels
        fitted_on, held_out = context.i0.parts()
        if not all(part.count(context.suite.threat.target) for part in (fitted_on, held_out)):
            fitted_on = held_out = context.i0  # Too few images to hold any out.

        def stage(share: float, rate: float) -> Context:
            steps = math.ceil(share * context.suite.fitting.steps)
            # The threat model, and no loss, decides whether a patch must be printable.
            fitting = Fitting(
                steps=steps, resolution=_SIDE, rate=rate, nps_weight=0, tv_weight=0, tv_floor=0
            )
            return replace(context.with_fitting(**fitting.model_dump()), i0=fitted_on)

        def choose(patches: Sequence[Tensor]) -> Tensor:
            return strongest(patches, victim.defended, context, held_out)

        brief = stage(_TRIAL_SHARE, _TRIAL_RATE)
        trials = {
            fit.patch: (objective, fit.history)
            for run, (objective, start) in enumerate(_trials(source, transferred), _FIRST_RUN)
            for fit in [brief.fit_patch(source, objective, run, start)]
        }
        leader = choose(list(trials))
        objective, history = trials[leader]
        final = stage(1, _FINAL_RATE).fit_patch(source, objective, _FIRST_RUN + _TRIALS, leader)
        late = final.snapshots[::-2][:_FINALISTS][::-1]
        histories = {transferred: transfer.history, leader: history}
        winner = choose([*histories, *late])
        return Patches([winner], histories.get(winner, final.history))


def _trials(detector: Detector, transferred: Tensor) -> list[tuple[Objective, Tensor | None]]:
    """Each loss, with its start. None is noise."""
    warm, grey = resize(transferred, [_SIDE, _SIDE]), torch.full((3, _SIDE, _SIDE), 0.5)
    if PATCH_CLASS in detector.classes:
        return [(_HIDE, warm), (_SUPPRESS, grey), (_ABUSE, grey), (_ABUSE, None)]
    return [(_HIDE, warm), (_EVADE, grey), (_EVADE, None), (_EVADE_HARD, grey)]

"""Our own defense: the detector learns a patch class, against patches that keep adapting to it.

Before each later round of training, the real adaptive attack is run, and its patches join in.
A round starts from the weights of the one before and nothing else, so the shipped ones can go on.
"""

import math
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field, PositiveFloat

from patchbench.attacks.adaptive import Race
from patchbench.attacks.adaptive.bank import read_bank
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.data.frames import STRIDE
from patchbench.benchmark.detectors.base import Detector, Trainable, trainable
from patchbench.benchmark.detectors.weights import load_yolov2, read_card
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining
from patchbench.benchmark.threat.patches import BySize, Patch
from patchbench.benchmark.threat.placement import PATCH_CLASS
from patchbench.defenses.hardened.sparring import Sparring, Steady

WEIGHTS = SHIPPED / "hardened.safetensors"

_SEEDS_APART = 1000  # So that it never trains on a run of the attack that it is then ranked by.
# A round, in the suite's `[defense_training]`. Its views are small crops, and not small images.
_STEPS, _BATCH, _RATE, _SIZE, _ZOOM, _REPEATS = 5, 0.5, 0.6, 2 / 3, 1.4, 2


class Hardened(Retraining):
    def __init__(
        self,
        rounds: Annotated[int, Field(ge=1, le=20)] = 2,
        attack_steps: Annotated[int, Field(ge=0, le=20)] = 1,
        noise: Annotated[float, Field(ge=0, le=32)] = 2,
        patch_class: bool = True,
        patches: bool = True,
        pace: PositiveFloat = 1,
    ) -> None:
        self._rounds, self._attack_steps, self._noise = rounds, attack_steps, noise
        self._patch_class, self._patches, self._pace = patch_class, patches, pace

    def build(self, detector: Detector, context: Context) -> Detector:
        model, recipe = trainable(detector), self._recipe(context)
        origin = {
            "start": model.fingerprint(),
            "target": context.suite.threat.target,
            "options": {n[1:]: value for n, value in vars(self).items() if n != "_rounds"},
            "training": recipe.model_dump(mode="json"),
        }
        done = [] if context.retrain else self._shipped_rounds(origin)
        if done:
            model = load_yolov2(WEIGHTS)
        elif self._patch_class and self._patches:
            model = model.with_class(PATCH_CLASS)
        for number in range(len(done), self._rounds):
            seeded = replace(context, seed=context.seed + _SEEDS_APART * number)
            model = self._round(model, recipe, seeded, fed_back=number > 0)
            done.append(dict(model.recipe))
        seconds = sum(each.get("seconds", 0) for each in done)
        model.recipe = {**done[-1], **origin, "rounds": done, "seconds": seconds}
        return model

    def _shipped_rounds(self, origin: dict[str, Any]) -> list[dict[str, Any]]:
        """The recipe of each, if they are the first of ours."""
        shipped = read_card(WEIGHTS).recipe
        is_ours = origin.items() <= shipped.items() and len(shipped["rounds"]) <= self._rounds
        return shipped["rounds"] if is_ours else []

    def _round(
        self, model: Trainable, recipe: Training, context: Context, fed_back: bool
    ) -> Trainable:
        if not self._patches:
            return context.train(Steady(model), recipe).trained()
        known = [entry.patch for entry in read_bank()]
        if fed_back:
            raced = _raced(model, context)
            known += raced * (len(known) // len(raced))
        given = context.suite.threat, known, self._attack_steps, self._noise / 255, context.seed
        return context.train(Sparring(model, *given), recipe).trained()

    def _recipe(self, context: Context) -> Training:
        usual = context.suite.defense_training
        stage = Stage(
            size=STRIDE * math.ceil(_SIZE * usual.stages[-1].size / STRIDE),
            steps=usual.steps * (1 if context.suite.reduced else _STEPS),
        )
        return Training(
            stages=(stage,),
            batch=math.ceil(_BATCH * usual.batch),
            rate=self._pace * _RATE * usual.rate,
            weight_decay=usual.weight_decay,
            freeze_early=False,
            i0_repeats=_REPEATS * usual.i0_repeats,
            zoom=_ZOOM,
        )


def _raced(detector: Detector, context: Context) -> list[Patch]:
    """`adaptive`'s finalists, found without the held-out images."""
    context = replace(context, i0=context.training_data()[0])
    finalists = Race(detector, detector, context).finalists(read_bank())
    return [BySize(*(run.patch for run in runs)) for runs in zip(*finalists, strict=True)]

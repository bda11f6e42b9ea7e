"""Our own defense: the detector learns a patch class, against patches that keep adapting to it.

After each round of training, the real adaptive attack is run, and its patches join the next.
"""

import math
from dataclasses import replace
from typing import Annotated

from pydantic import Field, PositiveFloat

from patchbench.attacks.adaptive import Race
from patchbench.attacks.adaptive.bank import read_bank
from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.data.frames import STRIDE
from patchbench.benchmark.detectors.base import Detector, trainable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining
from patchbench.benchmark.threat.placement import PATCH_CLASS
from patchbench.defenses.hardened.sparring import Sparring

_SEEDS_APART = 1000  # So that it never trains on a run of the attack that it is then ranked by.
# For the first round and for each later one, in the suite's `[defense_training]`:
_FIRST, _LATER = (6, 2, 5 / 6), (1, 0.6, 1)  # Steps, rate and image size.


class Hardened(Retraining):
    def __init__(
        self,
        feedback: Annotated[int, Field(ge=0, le=20)] = 2,
        attack_steps: Annotated[int, Field(ge=0, le=20)] = 2,
        noise: Annotated[float, Field(ge=0, le=32)] = 2,
        patch_class: bool = True,
        patches: bool = True,
        pace: PositiveFloat = 1,
    ) -> None:
        self._feedback, self._attack_steps, self._noise = feedback, attack_steps, noise
        self._patch_class, self._patches, self._pace = patch_class, patches, pace

    def build(self, detector: Detector, context: Context) -> Detector:
        start, threat = trainable(detector), context.suite.threat
        origin = {"start": start.fingerprint(), "target": threat.target, "options": self._options}
        if self._patch_class and self._patches:
            start = start.with_class(PATCH_CLASS)
        sparring = Sparring(start, threat, self._attack_steps, self._noise / 255, context.seed)
        learner, rounds = sparring if self._patches else start, []
        for number in range(self._feedback + 1):
            seeded = replace(context, seed=context.seed + _SEEDS_APART * number)
            if number and isinstance(learner, Sparring):
                _feed_back(learner, seeded)
            learner = seeded.train(learner, self._recipe(context, number))
            rounds.append(learner.recipe)
        trained = learner.trained() if isinstance(learner, Sparring) else learner
        seconds = sum(each.get("seconds", 0) for each in rounds)
        trained.recipe = {**rounds[0], **origin, "later": rounds[1:], "seconds": seconds}
        return trained

    @property
    def _options(self) -> dict[str, object]:
        return {name[1:]: value for name, value in vars(self).items()}

    def _recipe(self, context: Context, number: int) -> Training:
        usual, (steps, rate, size) = context.suite.defense_training, _LATER if number else _FIRST
        stage = Stage(
            size=STRIDE * math.ceil(size * usual.stages[-1].size / STRIDE),
            steps=usual.steps * (1 if context.suite.reduced else steps),
        )
        changes = {
            "stages": (stage,),
            "batch": 2 * usual.batch,
            "rate": self._pace * rate * usual.rate,
        }
        return Training.model_validate(usual.model_dump() | changes | {"freeze_early": False})


def _feed_back(sparring: Sparring, context: Context) -> None:
    detector, context = sparring.trained(), replace(context, i0=context.training_data()[0])
    finalists = Race(detector, detector, context).finalists(read_bank())
    sparring.pool.feed([[run.patch for run in runs] for runs in finalists])

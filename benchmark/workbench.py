"""A job's detectors and scores. Unlike the `Context` that it hands out, it can see test data."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from torch import Tensor

from benchmark.catalogue import DETECTORS
from benchmark.compute import Compute
from benchmark.context import Context
from benchmark.contracts import Patches, Victim
from benchmark.data.dataset import Dataset
from benchmark.detectors.base import Detector
from benchmark.detectors.weights import Card, save_weights, untrained
from benchmark.detectors.yolov2 import YOLOv2
from benchmark.errors import UserError
from benchmark.evaluation import Evaluation, evaluate, evaluation_key
from benchmark.job import Job
from benchmark.patches import accepted
from benchmark.registry import Spec


class Workbench:
    def __init__(self, job: Job) -> None:
        self.job, self.suite, self.splits = job, job.suite, job.splits
        compute = Compute.choose(job.device)
        self.context = Context(
            job.suite, job.splits.i0, job.splits.training, job.store, compute, job.seed, job.retrain
        )
        self._last_built: dict[Spec, Detector] = {}

    @cached_property
    def detector(self) -> Detector:
        """The undefended detector: the one that the suite names, or one trained by its recipe."""
        suite, target = self.suite, self.suite.threat.target
        if suite.detector is None:
            self.splits.training()  # If any is missing, say so before downloading a backbone.
            start = untrained(
                suite.base_training.body, target, self.job.seed, self.job.store.root / "downloads"
            )
            return self.context.train(start, suite.base_training)
        detector: Detector = DETECTORS.create(DETECTORS.parse(suite.detector))
        if target not in detector.classes:
            raise UserError(
                f"{suite.detector} has no class {target!r}. It has: {', '.join(detector.classes)}."
            )
        return detector

    def defended(self, defense: Spec) -> Detector:
        if defense not in self._last_built:
            self._last_built = {
                defense: self.job.defenses.create(defense).build(self.detector, self.context)
            }
        return self._last_built[defense]

    def attack(self, defended: Detector, attack: Spec) -> Patches:
        made: Patches = self.job.attacks.create(attack).fit(
            Victim(self.detector, defended), self.context
        )
        return Patches(
            [accepted(pixels, f"The attack {attack}") for pixels in made.pixels], made.history
        )

    def evaluate(
        self, detector: Detector, dataset: Dataset, patches: Sequence[Tensor] = ()
    ) -> Evaluation:
        """Stored, so that all of a defense's cells share its clean detections."""
        key = evaluation_key(detector, dataset, patches, self.context)

        def make(folder: Path) -> None:
            evaluate(detector, dataset, patches, self.context).save(folder / "detections.json")

        return Evaluation.load(self.job.store.fetch("detections", key, make) / "detections.json")

    def save_model(self, model: Detector, out: Path) -> Card:
        """Write a weights file, with its recipe and its clean AP on images that it has not seen."""
        if not isinstance(model, YOLOv2):
            raise UserError(f"Only a YOLOv2 can be saved as weights, not a {type(model).__name__}.")
        target, scoring = self.suite.threat.target, self.suite.scoring
        scores = {
            f"{target} AP on {dataset.name}": self.evaluate(model, dataset)
            .score(target, scoring)
            .ap
            for dataset in (self.splits.held_out, self.splits.i1)
        }
        card = Card(
            body=model.body, classes=model.classes, recipe=dict(model.recipe), scores=scores
        )
        save_weights(model, out, card)
        return card

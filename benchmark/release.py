"""Train a detector and write it as a weights file, with its recipe and scores."""

from pathlib import Path

from benchmark.catalogue import DETECTORS
from benchmark.context import Context
from benchmark.data.splits import Splits
from benchmark.detectors.weights import Card, save_weights, untrained
from benchmark.detectors.yolov2 import YOLOv2
from benchmark.errors import UserError
from benchmark.evaluation import evaluate
from benchmark.job import Job
from benchmark.registry import Spec


def train_and_save(job: Job, defense: Spec | None, out: Path) -> Card:
    """The suite's base detector from the start, or `defense` built on the suite's detector."""
    suite, splits = job.suite, Splits(job.suite.data, job.data_root)
    splits.training()  # If any is missing, say so before downloading a backbone.
    context = Context.for_job(job, splits)
    if defense is None:
        start = untrained(
            suite.base_training.body, suite.threat.target, job.seed, job.store.root / "downloads"
        )
        model = context.train(start, suite.base_training)
    else:
        model = job.defenses.create(defense).build(
            DETECTORS.create(DETECTORS.parse(suite.detector)), context
        )
    if not isinstance(model, YOLOv2):
        raise UserError(
            f"The defense {defense} does not give a YOLOv2, so it has no weights to save."
        )
    scores = {
        f"{suite.threat.target} AP on {dataset.name}": evaluate(model, dataset, [], context)
        .score(suite.threat.target, suite.scoring)
        .ap
        for dataset in (splits.held_out, splits.i1)
    }
    card = Card(body=model.body, classes=model.classes, recipe=dict(model.recipe), scores=scores)
    save_weights(model, out, card)
    return card

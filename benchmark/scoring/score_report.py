"""Score every class, from a file of detections or from any others."""

from collections.abc import Sequence
from pathlib import Path

from patchbench.benchmark.config.settings import APRule, Scoring, class_name
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Dataset, Truth
from patchbench.benchmark.data.formats.coco import read_detections
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.scoring.metrics import ClassScore, score_each


class ScoreReport(ClassScore):
    """The headline class's figures, and those of every class that is labelled or detected."""

    label: str
    ap_rule: APRule
    threshold: float
    mean_ap: float | None
    classes: dict[str, ClassScore]


def read_labels(data: Path) -> Dataset:
    return open_source(str(data.absolute()), data)


def score_files(data: Path, detections: Path, label: str, scoring: Scoring) -> ScoreReport:
    dataset = read_labels(data)
    truths = [sample.truth for sample in dataset.samples]
    return score_classes(truths, read_detections(detections, dataset), label, scoring)


def score_classes(
    truths: Sequence[Truth], found: Sequence[Detections], label: str, scoring: Scoring
) -> ScoreReport:
    label = class_name(label)
    names = {label}.union(*(t.labels.tolist() for t in truths), *(f.labels.tolist() for f in found))
    classes = score_each(truths, found, sorted(names), scoring)
    aps = [score.ap for score in classes.values() if score.ap is not None]
    return ScoreReport(
        **classes[label].model_dump(),
        label=label,
        ap_rule=scoring.ap_rule,
        threshold=scoring.threshold,
        mean_ap=sum(aps) / len(aps) if aps else None,
        classes=classes,
    )

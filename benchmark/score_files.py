"""Score detections that some other program made."""

from pathlib import Path

from benchmark.data.coco import read_detections
from benchmark.data.dataset import class_name
from benchmark.data.sources import read_path
from benchmark.errors import blaming
from benchmark.metrics import ClassScore, score_class
from benchmark.progress import notice
from benchmark.settings import APRule, Scoring


class ScoreReport(ClassScore):
    """The headline class's figures, and those of every class that is labelled or detected."""

    label: str
    ap_rule: APRule
    threshold: float
    mean_ap: float | None
    classes: dict[str, ClassScore]


def score_files(
    data: Path, detections: Path, label: str, ap_rule: APRule, threshold: float
) -> ScoreReport:
    with blaming("--threshold"):
        scoring = Scoring(ap_rule=ap_rule, threshold=threshold)
    dataset, label = read_path(data), class_name(label)
    for problem in dataset.problems:
        notice(problem)
    truths, found = (
        [sample.truth for sample in dataset.samples],
        read_detections(detections, dataset),
    )
    names = {label}.union(*(t.labels.tolist() for t in truths), *(f.labels.tolist() for f in found))
    classes = {name: score_class(truths, found, name, scoring) for name in sorted(names)}
    aps = [score.ap for score in classes.values() if score.ap is not None]
    return ScoreReport(
        **classes[label].model_dump(),
        label=label,
        ap_rule=ap_rule,
        threshold=threshold,
        mean_ap=sum(aps) / len(aps) if aps else None,
        classes=classes,
    )

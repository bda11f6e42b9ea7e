"""Run a detector on a user's own photographs, and draw what it finds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from benchmark.context import Context
from benchmark.data.dataset import Box, Dataset, Sample, Truth
from benchmark.data.files import ImageFile
from benchmark.data.frames import resized
from benchmark.detectors.base import Detector
from benchmark.evaluation import evaluate
from benchmark.pictures import draw_photograph
from benchmark.placement import PATCH_CLASS


class Sighting(BaseModel):
    """Boxes are in the upright photograph's own pixels."""

    image: Path
    picture: Path
    boxes: list[Box]
    scores: list[float]
    labels: list[str]

    def __str__(self) -> str:
        counts = ", ".join(f"{count} x {label}" for label, count in Counter(self.labels).items())
        return f"{self.image}: {counts or 'nothing found'}. Drawn in {self.picture}"


def detect_photographs(
    paths: Sequence[Path], detector: Detector, context: Context, threshold: float, out: Path
) -> Iterator[Sighting]:
    files = [ImageFile(path) for path in paths]
    samples = [Sample(file.path.name, file, *file.size(), Truth.of([])) for file in files]
    evaluation = evaluate(detector, Dataset("photographs", "images", samples), [], context)
    target, size = context.suite.threat.target, context.suite.scoring.image_size
    out.mkdir(parents=True, exist_ok=True)
    stems: Counter[str] = Counter()
    for path, sample, found in zip(paths, samples, evaluation.detections, strict=True):
        found = found[(found.scores >= threshold) & np.isin(found.labels, [target, PATCH_CLASS])]
        width, height = resized(sample, size)
        boxes = found.boxes * ([sample.width / width, sample.height / height] * 2)
        found = replace(found, boxes=boxes)
        stems[path.stem.lower()] += 1
        repeat = stems[path.stem.lower()]
        picture = out / f"{path.stem}-detected{repeat if repeat > 1 else ''}.png"
        draw_photograph(sample, found, target, threshold).savefig(picture)
        yield Sighting(
            image=path,
            picture=picture,
            boxes=boxes.tolist(),
            scores=found.scores.tolist(),
            labels=found.labels.tolist(),
        )

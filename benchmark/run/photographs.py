"""Run a detector on a user's own photographs, and draw what it finds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel

from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Box, Dataset, Sample, Truth
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.tagging import GREEN, PINK, Tag, tagged
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import evaluate, in_own_pixels
from patchbench.benchmark.threat.placement import PATCH_CLASS

_SIDE = 900


class Boxes(BaseModel):
    """In the upright picture's own pixels."""

    boxes: list[Box]
    scores: list[float]
    labels: list[str]


class PhotographResult(Boxes):
    image: Path
    picture: Path

    def __str__(self) -> str:
        counts = ", ".join(f"{count} x {label}" for label, count in Counter(self.labels).items())
        return f"{self.image}: {counts or 'nothing found'}. Drawn in {self.picture}"


def detect_photographs(
    paths: Sequence[Path], detector: Detector, context: Context, threshold: float, out: Path
) -> list[PhotographResult]:
    files = [ImageFile(path) for path in paths]
    samples = [Sample(file.path.name, file, *file.size(), Truth.of([])) for file in files]
    evaluation = evaluate(detector, Dataset("photographs", "images", samples), [], context)
    out.mkdir(parents=True, exist_ok=True)

    def draw(image: Path, name: str, sample: Sample, found: Detections) -> PhotographResult:
        picture, kept = drawn(sample, found, context.suite, threshold)
        picture.save(out / name, compress_level=1)
        return PhotographResult(image=image, picture=out / name, **vars(kept))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        names = output_names(paths, ".png")
        results = pool.map(draw, paths, names, samples, evaluation.detections)
        return list(track(results, "Drawing", len(paths)))


def drawn(
    sample: Sample, found: Detections, suite: Suite, threshold: float
) -> tuple[Image.Image, Boxes]:
    """The picture with the people and patches that pass the threshold, and those boxes."""
    colours = {suite.threat.target: GREEN, PATCH_CLASS: PINK}
    found = found[(found.scores >= threshold) & np.isin(found.labels, list(colours))]
    found = in_own_pixels(found, sample, suite.scoring)
    tags = (Tag(box, f"{label} {score:.2f}", colours[label]) for box, score, label in found.rows())
    columns = {column: values.tolist() for column, values in vars(found).items()}
    return tagged(sample.open(), _SIDE, tags), Boxes(**columns)


def output_names(paths: Sequence[Path], suffix: str) -> Iterator[str]:
    stems: Counter[str] = Counter()
    for path in paths:
        stems[path.stem.lower()] += 1
        repeat = stems[path.stem.lower()]
        yield f"{path.stem}-detected{repeat if repeat > 1 else ''}{suffix}"

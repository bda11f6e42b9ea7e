"""The one scoring loop: paste, detect in float32, and keep the boxes."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.provenance import code_digest, model_key
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Annotation, Box, Dataset, Sample, Truth
from patchbench.benchmark.data.frames import Frame, by_shape, stack
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.scoring.metrics import ClassScore, score_class
from patchbench.benchmark.threat.pasting import Paster, draw_worn
from patchbench.benchmark.threat.patches import Worn, patch_fingerprint
from patchbench.benchmark.threat.placement import Footprint, draw_footprint
from patchbench.benchmark.threat.printability import threat_key

BATCH = 4
_DECODED_TOGETHER = 8


class _Stored(BaseModel):
    truths: list[list[Annotation]]
    detections: list[list[tuple[Box, float, str]]]
    seconds: float


@dataclass(frozen=True)
class Evaluation:
    """For each sample, in order: its labels with any patches among them, and what was found."""

    truths: list[Truth]
    detections: list[Detections]
    seconds: float

    def score(self, label: str, scoring: Scoring) -> ClassScore:
        return score_class(self.truths, self.detections, label, scoring)

    def save(self, path: Path) -> None:
        truths, detections = [t.rows() for t in self.truths], [d.rows() for d in self.detections]
        stored = _Stored(truths=truths, detections=detections, seconds=self.seconds)
        write_atomically(path, stored.model_dump_json().encode())

    @classmethod
    def load(cls, path: Path) -> "Evaluation":
        with as_user_error(path):
            stored = _Stored.model_validate_json(path.read_bytes())
        detections = list(map(Detections.of, stored.detections))
        return cls(list(map(Truth.of, stored.truths)), detections, stored.seconds)


def scored_footprint(frame: Frame, context: Context) -> Footprint:
    """A square patch's. It depends on the image's id and the seed alone."""
    return draw_footprint(frame, context.suite.threat, _stream(frame, context), context.position)


def attacked_frames(samples: Sequence[Sample], patches: Worn, context: Context) -> list[Frame]:
    frames = context.frames.load_all(samples, context.suite.scoring.image_size)
    if not patches:
        return frames
    threat, paster = context.suite.threat, Paster(context.suite.threat)

    def attacked(frame: Frame) -> Frame:
        if isinstance(patches, Mapping):
            return paster.patched(frame, patches[frame.id], scored_footprint(frame, context))
        worn = draw_worn(frame, patches, threat, _stream(frame, context), context.position)
        return paster.patched(frame, *worn)

    return list(map(attacked, frames))


def _stream(frame: Frame, context: Context) -> np.random.Generator:
    return stream("scoring", context.seed, frame.id)


def in_own_pixels(found: Detections, sample: Sample, scoring: Scoring) -> Detections:
    """From the pixels of the resized image, which the detector saw."""
    width, height = sample.resized(scoring.image_size)
    return replace(found, boxes=found.boxes * ([sample.width / width, sample.height / height] * 2))


def evaluation_key(
    detector: Detector, dataset: Dataset, patches: Worn, context: Context, draw: int = 0
) -> dict[str, object]:
    pasting = [
        patch_fingerprint(patches),
        threat_key(context.suite.threat),
        context.seed,
        context.position,
    ]
    return {
        "draw": draw,
        "code": code_digest(__name__),
        "detector": model_key(detector),
        "data": dataset.fingerprint,
        "scoring": [context.suite.scoring, context.suite.scoring.target],
        "patches": pasting if patches else None,
        "device": context.compute.device.type,
    }


def evaluate(
    detector: Detector, dataset: Dataset, patches: Worn, context: Context, **how: Any
) -> Evaluation:
    return detect_all(detector.frozen(context.compute.exact), dataset, patches, context, **how)


def detect_all(
    frozen: Detector,
    dataset: Dataset,
    patches: Worn,
    context: Context,
    batch: int = BATCH,
    shown: bool = True,
    draw: int = 0,
    compute: Compute | None = None,
) -> Evaluation:
    """`draw` names the random numbers that the detector gets, if it uses any. `compute` is what it
    was frozen for, which for a reported figure is float32."""
    started = time.perf_counter()
    compute, scoring = compute or context.compute.exact, context.suite.scoring
    truths, detections = {}, {}
    label = f"Scoring {dataset.name}, {'patched' if patches else 'clean'}"
    batches = _batches(dataset, patches, context, batch)
    if shown:
        batches = track(batches, label, len(dataset.samples), size=lambda both: len(both[0]))
    for samples, frames in batches:
        with seeded("detecting", draw, samples[0].id), torch.no_grad(), compute.autocast():
            found = frozen.detect(stack(frames, compute.device), scoring)
        check_detections(found, len(frames))
        for sample, frame, boxes in zip(samples, frames, found, strict=True):
            # A box that runs into the padding is cut back to the photograph.
            _, height, width = frame.pixels.shape
            inside = np.clip(boxes.boxes, 0, (width, height, width, height))
            kept = replace(boxes, boxes=inside)
            truths[sample] = frame.truth
            detections[sample] = kept.best(scoring.max_boxes) if scoring.max_boxes else kept
    return Evaluation(
        [truths[s] for s in dataset.samples],
        [detections[s] for s in dataset.samples],
        time.perf_counter() - started,
    )


def check_detections(found: object, images: int) -> None:
    each = found if isinstance(found, Sequence) and len(found) == images else [None]
    for boxes in each:
        parts = vars(boxes).values() if isinstance(boxes, Detections) else [None]
        if boxes is None or not all(isinstance(part, np.ndarray) for part in parts):
            raise UserError("`detect` must return one `Detections` of NumPy arrays for each image.")
        _check_values(boxes)


def _check_values(found: Detections) -> None:
    count = len(found.scores)
    if (found.boxes.shape, found.labels.shape) != ((count, 4), (count,)):
        raise UserError("`detect` must give N x 4 boxes, with N scores and N labels.")
    if count and found.labels.dtype.kind not in "UO":
        raise UserError("`detect` must label its boxes with class names, not numbers.")
    if not (np.isfinite(found.boxes).all() and ((found.scores >= 0) & (found.scores <= 1)).all()):
        raise UserError("`detect` gave a box with NaN or infinity, or a score outside [0, 1].")


def _batches(
    dataset: Dataset, patches: Worn, context: Context, size: int
) -> Iterator[tuple[list[Sample], list[Frame]]]:
    """Several batches are decoded at once, so that no thread waits on one large file."""
    for group in by_shape(dataset.samples, context.suite.scoring.image_size):
        for samples in _chunks(group, size * _DECODED_TOGETHER):
            frames = attacked_frames(samples, patches, context)
            yield from zip(_chunks(samples, size), _chunks(frames, size), strict=True)


def _chunks[T](items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]

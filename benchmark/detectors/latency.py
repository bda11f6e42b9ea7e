"""How long detectors take for an image."""

import time
from collections.abc import Sequence
from statistics import median

import torch

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.devices.compute import Compute


def detection_seconds(
    detectors: Sequence[Detector],
    images: torch.Tensor,
    scoring: Scoring,
    compute: Compute,
    repeats: int,
) -> list[float]:
    """Each detector's median time per image. They take turns, so that drift affects all alike."""
    frozen = [detector.frozen(compute) for detector in detectors]
    times: list[list[float]] = [[] for _ in frozen]
    for _ in range(1 + repeats):
        for detector, taken in zip(frozen, times, strict=True):
            started = time.perf_counter()
            with torch.no_grad(), compute.autocast():
                detector.detect(images.clone(), scoring)
            taken.append((time.perf_counter() - started) / len(images))
    return [median(taken[1:]) for taken in times]

"""Other people's code draws from the global generators. These make it repeatable, and notice it."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.detectors.base import Detector

DRAWS = 3  # How often a random defense is run, for each gradient and for each score.


@contextmanager
def seeded(*name: object) -> Iterator[None]:
    """Within it, torch, NumPy and `random` give numbers that depend on `name` alone."""
    seed = int(digest(*name)[:8], 16)
    states = random.getstate(), np.random.get_state()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def is_random(frozen: Detector, images: Tensor, scoring: Scoring) -> bool:
    """Whether it uses a global generator, or answers differently with one of its own."""
    answers = []
    with seeded("probe"), torch.no_grad():
        before = _next_numbers()
    for _ in range(2):
        with seeded("probe"), torch.no_grad():
            answers.append([found.rows() for found in frozen.detect(images.clone(), scoring)])
            if _next_numbers() != before:
                return True
    return answers[0] != answers[1]


def _next_numbers() -> list[float]:
    devices = ["cpu", "cuda"] if torch.cuda.is_initialized() else ["cpu"]
    return [random.random(), np.random.random(), *(float(torch.rand(1, device=d)) for d in devices)]

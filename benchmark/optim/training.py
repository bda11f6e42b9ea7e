"""The one training loop."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from patchbench.benchmark.config.settings import Training
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.augment import random_colours, random_view
from patchbench.benchmark.data.dataset import Sample, Truth
from patchbench.benchmark.data.frames import Frame, stack_bytes, to_floats
from patchbench.benchmark.detectors.base import Learner, Trainable
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.seen import seen_by, set_seen
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.checkpoint import Checkpoint

_WARM_UP = 0.03
_MAX_GRADIENT_NORM = 10.0
_MOST_WORKERS, _STEPS_PER_WORKER = 4, 100


@dataclass(frozen=True)
class TrainingSet:
    """`load` may alter the frame that it returns, to paste patches for example. If it is
    `forkable`, it needs no GPU and keeps no state, so other processes may run it."""

    samples: Sequence[Sample]
    load: Callable[[Sample, np.random.Generator], Frame]
    forkable: bool = False


class Coach(Learner):
    """Trains a detector on images that it alters first. Its own buffers are saved with the
    detector's weights, so an attacker's state resumes too."""

    half_precision = True

    def __init__(self, detector: Trainable) -> None:
        super().__init__()
        self.detector, self.classes, self.stored_as = detector, detector.classes, detector.stored_as

    def trained(self) -> Trainable:
        detector = copy.deepcopy(self.detector).eval()
        detector.recipe = dict(self.recipe)
        set_seen(detector, seen_by(self))
        if not self.recipe:  # A dry run's stand-in, which has the weights that it began with.
            detector.identity = self.identity
        return detector


class _Batch(NamedTuple):
    pixels: Tensor
    truths: list[Truth]
    rng: np.random.Generator


def train(
    model: Learner, data: TrainingSet, recipe: Training, seed: int, compute: Compute, folder: Path
) -> float:
    """Train `model` in place, resuming from `folder`. Returns the seconds that it took."""
    compute = model.precision(compute)
    model.to(compute.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    model.train().requires_grad_(True)
    if recipe.freeze_early:
        model.freeze_early()
    learning = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(
        [
            {"params": [p for p in learning if p.dim() > 1], "weight_decay": recipe.weight_decay},
            {"params": [p for p in learning if p.dim() <= 1], "weight_decay": 0.0},
        ],
        fused=True,
    )
    sizes = [stage.size for stage in recipe.stages for _ in range(stage.steps)]

    @cache
    def order(epoch: int) -> np.ndarray:
        return stream("epoch", seed, epoch).permutation(len(data.samples))

    def draw(step: int) -> _Batch:
        number, frames = step // model.replays, []
        rng = stream("training", seed, number)
        for seen in range(number * recipe.batch, (number + 1) * recipe.batch):
            epoch, place = divmod(seen, len(data.samples))
            frame = data.load(data.samples[order(epoch)[place]], rng)
            frames.append(random_view(frame, sizes[step], rng, recipe.zoom))
        return _Batch(stack_bytes(frames), [frame.truth for frame in frames], rng)

    checkpoint, batches = Checkpoint(folder, model.state_dict(), optimiser), None
    ahead = data.forkable and compute.device.type == "cuda"
    for step in checkpoint.steps(len(sizes), "Training"):
        batches = batches or _drawn(draw, range(step, len(sizes)), ahead)
        pixels, truths, rng = next(batches)
        images = random_colours(to_floats(pixels, compute.device), rng)
        with seeded("training", seed, step // model.replays), compute.autocast():
            loss = model.loss(images, truths)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, _MAX_GRADIENT_NORM)
        progress = (step + 0.5) / len(sizes)
        for group in optimiser.param_groups:
            group["lr"] = cosine_rate(recipe.rate * min(1, progress / _WARM_UP), progress)
        optimiser.step()
    model.eval()
    return checkpoint.seconds


def _drawn(draw: Callable[[int], _Batch], steps: range, ahead: bool) -> Iterator[_Batch]:
    """One core cannot keep a GPU fed, so spare ones work `ahead`. The batches are the same."""
    workers = min(_MOST_WORKERS, torch.get_num_threads() - 1, len(steps) // _STEPS_PER_WORKER)
    if not (ahead and workers and sys.platform == "linux"):
        return map(draw, steps)
    loader: DataLoader[int] = DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=draw,  # type: ignore[arg-type]
        num_workers=workers,
        multiprocessing_context="fork",
    )
    return (batch for batch in loader)


def cosine_rate(peak: float, progress: float) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2

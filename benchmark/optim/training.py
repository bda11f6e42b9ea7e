"""The one training loop."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch

from patchbench.benchmark.config.settings import Training
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.augment import random_colours, random_view
from patchbench.benchmark.data.dataset import Sample
from patchbench.benchmark.data.frames import Frame, stack
from patchbench.benchmark.detectors.base import Learner
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.checkpoint import Checkpoint

_WARM_UP = 0.03
_MAX_GRADIENT_NORM = 10.0


@dataclass(frozen=True)
class TrainingSet:
    """`load` may alter the frame that it returns, to paste patches for example."""

    samples: Sequence[Sample]
    load: Callable[[Sample, np.random.Generator], Frame]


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

    checkpoint = Checkpoint(folder, model.state_dict(), optimiser)
    for step in checkpoint.steps(len(sizes), "Training"):
        rng = stream("training", seed, step)
        frames = []
        for seen in range(step * recipe.batch, (step + 1) * recipe.batch):
            epoch, place = divmod(seen, len(data.samples))
            frame = data.load(data.samples[order(epoch)[place]], rng)
            frames.append(random_view(frame, sizes[step], rng))
        images = random_colours(stack(frames, compute.device), rng)
        with seeded("training", seed, step), compute.autocast():
            loss = model.loss(images, [frame.truth for frame in frames])
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, _MAX_GRADIENT_NORM)
        progress = (step + 0.5) / len(sizes)
        for group in optimiser.param_groups:
            group["lr"] = cosine_rate(recipe.rate * min(1, progress / _WARM_UP), progress)
        optimiser.step()
    model.eval()
    return checkpoint.seconds


def cosine_rate(peak: float, progress: float) -> float:
    return peak * (1 + math.cos(math.pi * progress)) / 2

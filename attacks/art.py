"""ART's patch attacks, through `ArtDetector`.

Each puts one patch in the top left corner of an image, and is scored so. That is another threat
model than a patch on every person. ART makes every update, from a batch that we draw.
"""

from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from art.attacks import evasion
from torch import Tensor

from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.frames import by_shape, draw_batch, stack
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.methods.art_bridge import ArtDetector, Labels, same_length
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.gradient_attack import GradientAttack
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.optim.checkpoint import Checkpoint
from patchbench.benchmark.threat.placement import corner_side

_LEVEL = 1 / 255  # ART's own steps assume pixels from 0 to 255.


class _ArtAttack(GradientAttack):
    def follow(self, source: Detector, victim: Victim, context: Context) -> Patches:
        method, run = f"ART {type(self).__name__}", partial(self._run, source, context)
        cost = Cost.of_fitting(context.suite, times=2)
        return Patches([context.find_patch(source, method, run, cost)], position="image")

    def _run(self, detector: Detector, context: Context, folder: Path) -> Tensor:
        suite, target = context.suite, context.suite.threat.target
        size, batch = suite.scoring.image_size, suite.fitting.batch
        estimator = ArtDetector(detector, size, target, str(context.compute.device), suite.scoring)
        side = corner_side(suite.threat, size)
        with seeded("ART", context.seed):
            attack = self.create(
                estimator, patch_shape=(3, side, side), batch_size=batch, max_iter=1, verbose=False
            )
        # ART has no public way to save or restore its state.
        patch = torch.as_tensor(attack._patch)
        checkpoint = Checkpoint(folder, {"patch": patch}, getattr(attack, "_optimizer", None))
        groups = by_shape(context.i0.showing(target).samples, size)
        for step in checkpoint.steps(suite.fitting.steps, "Fitting with ART"):
            samples = draw_batch(groups, batch, stream("ART", context.seed, step))
            frames = context.frames.load_all(samples, size)
            images = stack(frames, torch.device("cpu"), at_least=side + 1).contiguous().numpy()
            labels = [estimator.labels(frame.truth.counted(target)) for frame in frames]
            with seeded("ART", context.seed, step):
                self.update(attack, patch, images, labels)
        return patch.detach().float().cpu()

    @abstractmethod
    def create(self, estimator: ArtDetector, **shared: Any) -> Any: ...

    @abstractmethod
    def update(self, attack: Any, patch: Tensor, images: np.ndarray, labels: list[Labels]) -> None:
        """Take one step, which changes `patch` in place."""


class AdversarialPatch(_ArtAttack):
    """Brown et al., 2017."""

    def create(self, estimator: ArtDetector, **shared: Any) -> Any:
        return evasion.AdversarialPatchPyTorch(
            estimator,
            rotation_max=0,
            learning_rate=5 * _LEVEL,
            patch_location=(0, 0),
            patch_type="square",
            targeted=False,
            **shared,
        )

    def update(self, attack: Any, patch: Tensor, images: np.ndarray, labels: list[Labels]) -> None:
        patch.grad = None  # ART would add each step's gradient to all those before.
        attack.generate(images, same_length(labels))


class DPatch(_ArtAttack):
    """Liu et al., 2018, untargeted."""

    def create(self, estimator: ArtDetector, **shared: Any) -> Any:
        return evasion.DPatch(estimator, learning_rate=5 * _LEVEL, **shared)

    def update(self, attack: Any, patch: Tensor, images: np.ndarray, labels: list[Labels]) -> None:
        centres = np.zeros((1, *images.shape[2:]), dtype=bool)
        centres[0, patch.shape[1] // 2, patch.shape[2] // 2] = True
        attack._patch = patch.numpy()
        patch.copy_(torch.from_numpy(attack.generate(images, labels, mask=centres)))


class RobustDPatch(_ArtAttack):
    """Lee and Kolter, 2019. It takes its labels from the detector."""

    def create(self, estimator: ArtDetector, **shared: Any) -> Any:
        # It rounds whole images to multiples of its step, which only one level leaves unharmed.
        return evasion.RobustDPatch(estimator, learning_rate=_LEVEL, **shared)

    def update(self, attack: Any, patch: Tensor, images: np.ndarray, labels: list[Labels]) -> None:
        attack._patch = patch.numpy()
        patch.copy_(torch.from_numpy(attack.generate(images)))

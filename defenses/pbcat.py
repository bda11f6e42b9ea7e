"""PBCAT (Li et al., 2025): adversarial training on small patches and faint noise at once.

The attack is free: the backward pass that trains the detector also moves the perturbations.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, interpolate

from patchbench.benchmark.config.settings import Stage
from patchbench.benchmark.data.boxes import diagonals
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.base import Detector, Trainable, trainable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining
from patchbench.benchmark.optim.training import Coach

_WORN, _SCALE, _JITTER, _CELLS = 0.5, 0.141, 0.141, 8
_PATCH_STEP, _PATCH_BOUND, _NOISE_BOUND = 8 / 255, 64 / 255, 4 / 255
_STEPS_OF_DEFENSE_TRAINING, _RATE = 8, 1e-4


class PBCAT(Retraining):
    def build(self, detector: Detector, context: Context) -> Detector:
        usual, times = context.suite.defense_training, _STEPS_OF_DEFENSE_TRAINING
        stage = Stage(
            size=usual.stages[-1].size, steps=usual.steps * (1 if context.suite.reduced else times)
        )
        recipe = usual.model_copy(update={"stages": (stage,), "rate": _RATE, "freeze_early": False})
        return context.train(
            Perturbed(trainable(detector), usual.batch, stage.size), recipe
        ).trained()


class Perturbed(Coach):
    family = "PBCAT"
    replays = 8
    patch: Tensor
    noise: Tensor
    pull: Tensor

    def __init__(self, detector: Trainable, batch: int, size: int) -> None:
        super().__init__(detector)
        for name, channels in (("patch", 3), ("noise", 3), ("pull", 1)):
            self.register_buffer(name, torch.zeros(batch, channels, size, size))

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        mask = self.mask(truths, np.random.default_rng(np.random.randint(1 << 31)))
        perturbed = (images + torch.lerp(self.noise, self.patch, mask)).clamp(0, 1).requires_grad_()
        perturbed.register_hook(self._climb)
        return self.detector.loss(perturbed, truths)

    def mask(self, truths: Sequence[Truth], rng: np.random.Generator) -> Tensor:
        """A square on some objects, less the half of its cells where the gradient was smallest."""
        mask = torch.zeros_like(self.pull)
        for image, truth in enumerate(truths):
            boxes = truth.boxes[rng.random(len(truth.boxes)) < _WORN]
            sizes, halves = boxes[:, 2:] - boxes[:, :2], _SCALE * diagonals(boxes)[:, None] / 2
            centres = boxes[:, :2] + sizes * rng.normal(0.5, _JITTER, sizes.shape)
            squares = np.hstack([centres - halves, centres + halves]).clip(0, mask.shape[3])
            for left, top, right, bottom in squares.round().astype(int).tolist():
                if right > left and bottom > top:
                    square = (
                        slice(image, image + 1),
                        slice(None),
                        slice(top, bottom),
                        slice(left, right),
                    )
                    cells = adaptive_avg_pool2d(self.pull[square], _CELLS)
                    chosen = cells.flatten().argsort().argsort().view_as(cells) >= _CELLS**2 // 2
                    mask[square] += interpolate(chosen.float(), (bottom - top, right - left))
        return mask.clamp(max=1)

    def _climb(self, gradient: Tensor) -> None:
        self.pull.copy_(gradient.norm(dim=1, keepdim=True))
        self.patch.add_(_PATCH_STEP * gradient.sign()).clamp_(-_PATCH_BOUND, _PATCH_BOUND)
        self.noise.add_(_NOISE_BOUND * gradient.sign()).clamp_(-_NOISE_BOUND, _NOISE_BOUND)

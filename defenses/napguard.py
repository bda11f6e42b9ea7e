"""NAPGuard (Wu, Wang, Zhao, Wang and Liu, 2024): a detector of patches, whose boxes turn grey.

It trains on sharpened images too, and is shown them with their natural features blurred.
"""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, mse_loss, pad, softplus
from torchvision.ops import Conv2dNormActivation, nms
from torchvision.transforms.v2.functional import gaussian_blur

from patchbench.attacks.adaptive.starts import resized
from patchbench.attacks.inria_patch import InriaPatch, InriaPatchSteps, PastePatches
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.anchors import Grid, new_head
from patchbench.benchmark.detectors.base import Detector, Learner, Trainable
from patchbench.benchmark.detectors.preprocessed import straight_through, with_surrogate
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.weights import load_weights
from patchbench.benchmark.detectors.yolo_loss import yolo_loss
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense, Setup
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.threat.placement import PATCH_CLASS

_WIDTHS = (3, 16, 32, 48, 64)  # Each halves the map.
_ANCHORS = ((22, 22), (44, 44), (88, 88))
_SHARPEN = ((0, -1, 0), (-1, 5, -1), (0, -1, 0))
_FOUND, _NMS_IOU, _MOST_PATCHES = 0.25, 0.45, 100
_NATURAL_PATCHES, _NATURAL_SIDE = 160, 48


class NAPGuard(Defense):
    """The shipped network serves every detector. With `train`, one is made from the suite."""

    def __init__(
        self, weights: Path = SHIPPED / "napguard.safetensors", train: bool = False
    ) -> None:
        self._weights, self._train = weights, train

    def needs(self, setup: Setup) -> Sequence[Step]:
        trains = (self._train or setup.context.retrain) and isinstance(setup.stand_in, Trainable)
        return InriaPatchSteps(setup).patches("P0") if trains else ()

    def build(self, detector: Detector, context: Context) -> Detector:
        network = PatchFinder(context.seed).eval()
        if self._train or context.retrain:
            patches = InriaPatch(detector, context).patches("P0") + _natural_patches(context)
            recipe = context.network_recipe(steps=2000, batch=8, rate=5e-3, size=320)
            recipe = recipe.model_copy(update={"i0_repeats": 16})
            network = context.train(
                network, recipe, PastePatches(patches, context.suite.threat, 0.9)
            )
        else:
            load_weights(network, self._weights)
        return with_surrogate(detector, network, "napguard")


class PatchFinder(Learner):
    family = "NAPGuard"
    classes = (PATCH_CLASS,)
    stored_as = torch.float16
    half_precision = True

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        width, layers = _WIDTHS[-1], []
        with seeded("napguard", seed):
            for depth, (narrow, wide) in enumerate(pairwise(_WIDTHS)):
                layers.append(Conv2dNormActivation(narrow, wide, stride=2))
                layers += [Conv2dNormActivation(wide, wide) for _ in range(depth > 0)]
            self.body = nn.Sequential(*layers, Conv2dNormActivation(width, width, dilation=2))
            self.head = new_head(width, len(_ANCHORS), 1)
        self.grid = Grid(_ANCHORS, 2 ** (len(_WIDTHS) - 1))

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mask, logits = self.mask(images)
        return straight_through(images.masked_fill(mask, 0.5), images), softplus(logits + 2)

    def mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What turns grey, and the logits of the surest boxes."""
        found = self.grid.candidates(self.head(self.body(_suppressed(images))))
        logits = found.objectness_logits
        best = logits.topk(min(_MOST_PATCHES, logits.shape[1]))
        mask = torch.zeros_like(images[:, :1], dtype=torch.bool)
        for own, boxes, scores, rows in zip(mask, found.boxes.detach(), *best, strict=True):
            sure = scores.sigmoid() >= _FOUND
            kept = boxes[rows[sure]][nms(boxes[rows[sure]], scores[sure].detach(), _NMS_IOU)]
            for left, top, right, bottom in kept.clamp(min=0).round().long().tolist():
                own[:, top:bottom, left:right] = True
        return mask, best.values

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        patches = [truth[truth.labels == PATCH_CLASS] for truth in truths]
        kernel = images.new_tensor(_SHARPEN).expand(3, 1, 3, 3)
        sharpened = conv2d(pad(images, [1] * 4, "replicate"), kernel, groups=3).clamp(0, 1)
        maps = self.body(torch.cat([images, sharpened])).chunk(2)
        plain, sharp = (yolo_loss(self.head(m), self.grid, patches, self.classes) for m in maps)
        return 0.6 * plain + 0.4 * sharp + 10 * mse_loss(*maps)


def _suppressed(images: Tensor) -> Tensor:
    """Blurred wherever the low frequencies are over two deviations from their mean."""
    (height, width), grey = images.shape[2:], images.detach().mean(1, keepdim=True)
    down, across = torch.fft.fftfreq(height, 1 / height), torch.fft.rfftfreq(width, 1 / width)
    passed = (down[:, None].hypot(across) <= (height + width) / 8).to(grey)
    low = torch.fft.irfft2(torch.fft.rfft2(grey) * passed, (height, width))
    deviation, mean = torch.std_mean(low, (2, 3), keepdim=True)
    return torch.where(
        (low - mean).abs() > 2 * deviation, gaussian_blur(images, [3, 3], [3, 3]), images
    )


def _natural_patches(context: Context) -> list[Tensor]:
    """Squares of the training photographs."""
    rng, samples = stream("natural patches", context.seed), context.training_data()[-1].samples
    patches = []
    for index in rng.integers(len(samples), size=_NATURAL_PATCHES).tolist():
        pixels = context.frames.load(samples[index], 4 * _NATURAL_SIDE).pixels
        side = int(min(pixels.shape[1:]) * rng.uniform(0.5, 1))
        top, left = (rng.integers(length - side + 1) for length in pixels.shape[1:])
        patches.append(
            resized(pixels[:, top : top + side, left : left + side] / 255, _NATURAL_SIDE)
        )
    return patches

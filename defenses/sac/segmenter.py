"""SAC's U-Net: 16 filters, four halvings and bilinear upsampling, on the image at half size."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import (
    avg_pool2d,
    binary_cross_entropy_with_logits,
    interpolate,
    max_pool2d,
)

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.base import Learner
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.threat.batches import with_patches
from patchbench.benchmark.threat.patches import patch_fingerprint
from patchbench.benchmark.threat.printability import threat_key

_DOWN = (3, 16, 32, 64, 128, 128)
_UP = ((256, 64), (128, 32), (64, 16), (32, 16))
_POSITIONS: tuple[Position | None, ...] = ("person", "person", "person", "background", None)


class Segmenter(Learner):
    family = "Segmenter"
    classes = ("patch",)
    stored_as = torch.float16
    half_precision = True

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        with seeded("segmenter", seed):
            self.down = nn.ModuleList(_twice(a, b, b) for a, b in pairwise(_DOWN))
            self.up = nn.ModuleList(_twice(a, a // 2, b) for a, b in _UP)
            self.head = nn.Conv2d(_UP[-1][1], 1, 1)
        self.head.bias = nn.Parameter(torch.tensor([-4.0]))  # Few pixels are a patch's.
        self._banks: Sequence[Sequence[Tensor]] = ()
        self._threat = Threat()

    def forward(self, images: Tensor) -> Tensor:
        """Logits, batch x 1 x H/2 x W/2."""
        features, skipped = avg_pool2d(images, 2), []
        for depth, block in enumerate(self.down):
            features = block(max_pool2d(features, 2) if depth else features)
            skipped.append(features)
        for block, skip in zip(self.up, skipped[-2::-1], strict=True):
            grown = interpolate(features, skip.shape[2:], mode="bilinear").to(skip.dtype)
            features = block(torch.cat([skip, grown], dim=1))
        logits: Tensor = self.head(features)
        return logits.float()

    def with_patches(self, banks: Sequence[Sequence[Tensor]], threat: Threat) -> Self:
        """A copy whose `loss` pastes these patches, drawing as often from each bank."""
        changed = copy.deepcopy(self)
        changed._banks, changed._threat = banks, threat
        pasted = digest([patch_fingerprint(bank) for bank in banks], threat_key(threat))
        changed.identity = pasted if banks else ""
        return changed

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        rng = np.random.default_rng(np.random.randint(1 << 31))
        batch = with_patches(images, truths, self._banks, self._threat, rng, _POSITIONS)
        logits, wanted = self(batch.images), avg_pool2d(batch.masks, 2)
        # Cross-entropy alone is slow to leave "all background", so Dice is added.
        marks = logits.sigmoid()
        dice: Tensor = 1 - (2 * (marks * wanted).sum() + 1) / (marks.sum() + wanted.sum() + 1)
        return binary_cross_entropy_with_logits(logits, wanted) + 0.1 * dice


def _twice(inputs: int, middle: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(
            layer
            for a, b in pairwise((inputs, middle, outputs))
            for layer in (
                nn.Conv2d(a, b, 3, padding=1, bias=False),
                nn.BatchNorm2d(b),
                nn.ReLU(True),
            )
        )
    )

"""Batches that wear patches, with the masks that a defense can learn from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.frames import Frame
from patchbench.benchmark.threat.pasting import Paster, draw_worn
from patchbench.benchmark.threat.patches import BySize, Patch


class PatchedBatch(NamedTuple):
    """`images` wear patches, and `clean` are the same images without them. Both are float32,
    batch x 3 x H x W, RGB in [0, 1]. `masks` is batch x 1 x H x W: 1 on a patch, and 0 elsewhere.
    """

    images: Tensor
    masks: Tensor
    clean: Tensor


def with_patches(
    clean: Tensor,
    truths: Sequence[Truth],
    banks: Sequence[Sequence[Patch]],
    threat: Threat,
    rng: np.random.Generator,
    positions: Sequence[Position | None] = ("person",),
) -> PatchedBatch:
    """Each image draws one of the `positions`, where None leaves it clean, then one of the
    `banks`, and then one patch of that."""
    images, masks, paster = (
        clean.clone(),
        torch.zeros_like(clean[:, :1]),
        Paster(threat, clean.device),
    )
    for image, mask, truth in zip(images.split(1), masks, truths, strict=True):
        if position := positions[int(rng.integers(len(positions)))]:
            bank = banks[int(rng.integers(len(banks)))]
            patch, footprint = draw_worn(Frame("", image[0], truth), bank, threat, rng, position)
            patch = (
                BySize(*(p.to(image) for p in patch))
                if isinstance(patch, BySize)
                else patch.to(image)
            )
            with torch.autocast(clean.device.type, enabled=False):
                paster.paste(image, patch, [footprint])
                paster.mark(mask[0], patch, footprint)
    return PatchedBatch(images, masks, clean)

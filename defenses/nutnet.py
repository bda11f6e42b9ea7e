"""NutNet (Lin, Zhao, Chen and He, 2024): grey out what a tiny autoencoder cannot rebuild.

It learns from clean photographs alone, and is trained to fail on noise.
"""

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import affine_grid, grid_sample, pad, relu

from patchbench.attacks.adaptive.bank import read_bank
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.base import Detector, Learner
from patchbench.benchmark.detectors.preprocessed import straight_through, with_surrogate
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.weights import load_weights
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense

BLOCK = 13
_WIDTHS, _STRIDES = (3, 8, 16, 32), (1, 2, 2)
_BLOCK_ERROR, _PIXEL_ERROR = 0.125, 0.2
_BLOCKS_A_STEP, _NOISY_STEPS = 200, 0.25
_SEEDS, _JUDGED_BATCHES = 3, 8
_CLEAN_WEIGHT = 5  # In choosing a seed: a share of clean pixels lost, against one of a patch found.


class NutNet(Defense):
    """The shipped autoencoder serves every detector. With `train`, one is made from the suite."""

    def __init__(self, weights: Path = SHIPPED / "nutnet.safetensors", train: bool = False) -> None:
        self._weights, self._train = weights, train

    def build(self, detector: Detector, context: Context) -> Detector:
        if self._train or context.retrain:
            return with_surrogate(detector, _best_of_seeds(context), "nutnet")
        load_weights(network := Autoencoder().eval(), self._weights)
        return with_surrogate(detector, network, "nutnet")


class Autoencoder(Learner):
    family = "NutNet"
    classes = ()
    half_precision = True  # For the detector behind it. This network stays in float32.

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        shapes, layers = list(zip(pairwise(_WIDTHS), _STRIDES, strict=True)), list[nn.Module]()
        with seeded("nutnet", seed):
            for (narrow, wide), stride in shapes:
                layers += [nn.Conv2d(narrow, wide, 2, stride, 1), nn.ReLU()]
            for (narrow, wide), stride in shapes[::-1]:
                layers += [nn.ConvTranspose2d(wide, narrow, 2, stride, 1), nn.ReLU()]
        self.rebuild = nn.Sequential(*layers[:-1], nn.Tanh())

    def precision(self, fastest: Compute) -> Compute:
        return fastest.exact

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mask, errors = self.mask(images)
        return torch.lerp(images, torch.full_like(images, 0.5), mask), relu(
            errors - 0.8 * _BLOCK_ERROR
        )

    def mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What turns grey, and each block's mean squared error."""
        blocks = _blocks(images)
        difference = (self.rebuild(blocks.flatten(0, 2)).view_as(blocks) - blocks).abs()
        errors = difference.square().mean((3, 4, 5), keepdim=True)
        excesses = errors / _BLOCK_ERROR - 1, difference.sum(3, keepdim=True) / _PIXEL_ERROR - 1
        by_block, by_pixel = (
            straight_through((e > 0).float(), (4 * e).sigmoid()) for e in excesses
        )
        mask = (by_block * by_pixel).permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)
        return mask[..., : images.shape[2], : images.shape[3]], errors

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        blocks = _blocks(images).flatten(0, 2)
        blocks = blocks[torch.randint(len(blocks), (_BLOCKS_A_STEP,)).to(blocks.device)]
        noisy = torch.rand(()) < _NOISY_STEPS
        rebuilt: Tensor = self.rebuild(_with_noise(blocks) if noisy else blocks)
        return (rebuilt.flatten(1).var(1) - 1 if noisy else rebuilt - blocks).square().mean()


def _blocks(images: Tensor) -> Tensor:
    """batch x row x column x 3 x 13 x 13, in [-1, 1]."""
    height, width = images.shape[2:]
    whole = pad(2 * images - 1, (0, -width % BLOCK, 0, -height % BLOCK), "replicate")
    return whole.unfold(2, BLOCK, BLOCK).unfold(3, BLOCK, BLOCK).permute(0, 2, 3, 1, 4, 5)


def _with_noise(blocks: Tensor) -> Tensor:
    """Each gets a 3 x 3 tile of noise, enlarged, at or near its centre."""
    count = len(blocks)
    tiles = torch.cat([torch.randn(count, 3, 3, 3).clamp(0, 1), torch.ones(count, 1, 3, 3)], 1)
    shrink = BLOCK / 3 / torch.empty(count, 2).uniform_(1.5, 4)
    shift = torch.randint(-1, 2, (count, 2)) / 2
    warps = torch.cat([shrink.diag_embed(), (shrink * shift)[..., None]], dim=2)
    grid = affine_grid(warps, [count, 4, BLOCK, BLOCK], align_corners=False)
    laid = grid_sample(tiles, grid, align_corners=False).to(blocks)
    return blocks * (1 - laid[:, 3:]) + laid[:, :3]


def _best_of_seeds(context: Context) -> Autoencoder:
    """Seeds differ widely, so each is tried on the held-out images."""
    recipe = context.network_recipe(steps=8000, batch=2, rate=0.01, size=256)
    recipe = recipe.model_copy(update={"weight_decay": 1e-5})
    held_out = replace(
        context, i0=context.i0.parts()[1] if context.i0.parts()[1].samples else context.i0
    )
    patches = [entry.patch for entry in read_bank()]

    @torch.no_grad()
    def merit(network: Autoencoder) -> float:
        masking, total = copy.deepcopy(network).to(context.compute.device), 0.0
        for batch in islice(held_out.patched_batches(patches), _JUDGED_BATCHES):
            found = (masking.mask(batch.images)[0] * batch.masks).sum() / (1 + batch.masks.sum())
            total += float(found - _CLEAN_WEIGHT * masking.mask(batch.clean)[0].mean())
        return total

    seeds = range(_SEEDS * context.seed, _SEEDS * (context.seed + 1))
    return max((context.train(Autoencoder(seed), recipe) for seed in seeds), key=merit)

"""Z-Mask (Rossolini, Nesti, Brau, Biondi and Buttazzo, 2023): black out whatever makes the
detector's own layers far more active than clean images do."""

import copy
from collections import defaultdict
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, binary_cross_entropy, interpolate

from patchbench.attacks.adaptive.bank import read_bank
from patchbench.benchmark.core.errors import UnsupportedError
from patchbench.benchmark.core.provenance import code_digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.detectors.base import (
    Detector,
    Differentiable,
    differentiable,
    why_no_gradient,
)
from patchbench.benchmark.detectors.preprocessed import straight_through, with_surrogate
from patchbench.benchmark.detectors.shown import networks
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense
from patchbench.benchmark.methods.steps import Cost

_STRIDES = 4, 8, 16  # Of the two shallow layers, and the deep one. Maps are made at the first.
_POOLS = 64, 32, 16, 8  # In the image's pixels.
_IMAGES, _STEPS, _RATE = 50, 500, 0.01
_MOST_ACTIVE = 0.03  # The share of the shallow map that the evasion measure looks at.


class ZMask(Defense):
    def unsupported(self, detector: Detector) -> str | None:
        return why_no_gradient(networks(detector)[0])

    def build(self, detector: Detector, context: Context) -> Detector:
        masker = Masker(differentiable(networks(detector)[0]))

        def make(folder: Path) -> None:
            fitted = copy.deepcopy(masker).to(context.compute.device)
            fitted.fit(context)
            write_atomically(
                folder / "fitted.safetensors", safetensors.torch.save(fitted.fitted.state_dict())
            )

        key = context.fitting_key(masker.network, "zmask") | {"zmask": code_digest(__name__)}
        del key["fitting"]
        if folder := context.fetch("models", key, make, Cost.of_scoring(3 * _IMAGES)):
            masker.fitted.load_state_dict(
                safetensors.torch.load_file(folder / "fitted.safetensors")
            )
        return with_surrogate(detector, masker, "zmask")


class Masker(nn.Module):
    """It reads a copy of the detector, so that attacks may speed up the one that it defends."""

    def __init__(self, network: Differentiable) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        widths = [len(layer[0]) for layer in self._layers(torch.zeros(1, 3, 128, 128))]
        self.fitted = nn.ParameterDict(
            {
                "means": torch.zeros(sum(widths), 1, 1),
                "deviations": torch.ones(sum(widths), 1, 1),
                "gates": torch.tensor([[4.0, 2, -1, 0]] * 2),
                "threshold": torch.tensor(0.0),
            }
        ).requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        mask, shallow = self.mask(images)
        count = max(1, int(_MOST_ACTIVE * shallow[0].numel()))
        return straight_through(images * (1 - mask), images), shallow.flatten(1).topk(count).values

    def mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What is blacked out, and the shallow layers' map."""
        shallow, coarse = self._maps(images)
        soft = self._soft_mask(shallow, coarse)
        attacked = _alarm(shallow, coarse, soft) > self.fitted["threshold"]
        return interpolate(soft, images.shape[2:], mode="bilinear").gt(
            0.5
        ) * attacked.float(), shallow

    def fit(self, context: Context) -> None:
        """The layers' statistics on clean images, then the gates, and then the threshold."""
        patches = [entry.patch for entry in read_bank()]
        count = min(_IMAGES, len(context.i0.samples))
        batches, fitted = list(islice(context.patched_batches(patches, 1), count)), self.fitted
        with torch.no_grad(), context.compute.exact.autocast():
            moments = torch.stack([self._moments(batch.clean) for batch in batches]).mean(0)
            fitted["means"][:] = moments[0]
            fitted["deviations"][:] = (moments[1] - moments[0] ** 2).clamp(min=1e-6).sqrt()
            patched, clean = ([self._maps(batch[part]) for batch in batches] for part in (0, 2))
        wanted = torch.cat([avg_pool2d(batch.masks, _STRIDES[0]).flatten() for batch in batches])
        maps = [torch.cat([each.flatten() for each in kind]) for kind in zip(*patched, strict=True)]
        optimiser = torch.optim.Adam([fitted["gates"].requires_grad_()], _RATE)
        for _ in range(_STEPS):
            optimiser.zero_grad()
            binary_cross_entropy(self._soft_mask(*maps), wanted).backward()
            optimiser.step()
        fitted.requires_grad_(False)
        raised, calm = (
            torch.cat([_alarm(*pair, self._soft_mask(*pair)).flatten() for pair in kind])
            for kind in (patched, clean)
        )
        right = (raised > calm[:, None]).sum(1) + (calm <= calm[:, None]).sum(1)
        fitted["threshold"].copy_(calm[right.argmax()])

    def _layers(self, images: Tensor) -> list[Tensor]:
        """The last features at each shallow stride, and the middle ones at the deep one."""
        seen: dict[int, list[Tensor]] = defaultdict(list)

        def keep(_: nn.Module, given: tuple[Tensor, ...]) -> None:
            seen[round(images.shape[3] / given[0].shape[3])].append(given[0])

        convolutions = [part for part in self.network.modules() if isinstance(part, nn.Conv2d)]
        dtype = convolutions[0].weight.dtype if convolutions else torch.float32
        with (
            ExitStack() as hooks,
            torch.autocast(images.device.type, torch.bfloat16, dtype != torch.float32),
        ):
            for convolution in convolutions:
                hooks.enter_context(convolution.register_forward_pre_hook(keep))
            # By its class, so that this pass is not taken for the one that the defense guards.
            type(self.network).candidates(self.network, images)
        finest, middle, deep = (seen[stride] for stride in _STRIDES)
        if not (finest and middle and deep):
            raise UnsupportedError("Z-Mask needs convolutions at strides of 4, 8 and 16.")
        return [layer.float() for layer in (finest[-1], middle[-1], deep[len(deep) // 2])]

    def _moments(self, images: Tensor) -> Tensor:
        layers = self._layers(images)
        means = [
            torch.cat([(x[0] ** n).mean((1, 2), keepdim=True) for x in layers]) for n in (1, 2)
        ]
        return torch.stack(means)

    def _maps(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The paper's S, from the shallow layers, and its C, from all at the largest pools."""
        layers = self._layers(images)
        widths, size = (
            [layer.shape[1] for layer in layers],
            [n // _STRIDES[0] for n in images.shape[2:]],
        )
        statistics = (self.fitted[name].split(widths) for name in ("means", "deviations"))
        refined = []
        for stride, layer, mean, deviation in zip(_STRIDES, layers, *statistics, strict=True):
            scores, heats = (layer - mean) / deviation, list[Tensor]()
            for pool in _POOLS if stride < _STRIDES[-1] else _POOLS[:2]:
                heat = _pooled(scores, pool // stride).abs().mean(1, keepdim=True)
                heat = interpolate(heat, size, mode="bilinear")
                if heats:
                    heat = heat * heats[-1] / (1 + heats[-1].amax((2, 3), keepdim=True))
                heats.append(heat)
            refined.append(heats)
        shallow = torch.stack([heats[-1] for heats in refined[:-1]])
        return shallow.amax(0), torch.stack([heats[1] for heats in refined]).amax(0)

    def _soft_mask(self, shallow: Tensor, coarse: Tensor) -> Tensor:
        def gate(values: Tensor, number: int) -> Tensor:
            a, b, c, d = self.fitted["gates"][number]
            return torch.sigmoid(a * torch.tanh(b * values + c) + d)

        return gate(shallow * gate(coarse, 0), 1)


def _pooled(scores: Tensor, side: int) -> Tensor:
    """The mean round each cell, an axis at a time."""
    for window in ((side | 1, 1), (1, side | 1)):
        scores = avg_pool2d(scores, window, 1, (window[0] // 2, window[1] // 2))
    return scores


def _alarm(shallow: Tensor, coarse: Tensor, mask: Tensor) -> Tensor:
    return (shallow * coarse * mask).sum((2, 3), True) / (1 + mask.sum((2, 3), True))

"""What an attack's loss is given, and the per-person loss that most of them build on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torchvision.ops import box_iou

from patchbench.benchmark.detectors.candidates import Candidates

_COVERS = 0.4  # A little under the IoU at which a box counts, so that near misses are pressed too.
_BEST = 8
_ABSENT = -30.0
_HIDDEN = -3.0  # The logit of a score of 5%. Below it, a person has little left to lose.


@dataclass(frozen=True)
class Targets:
    """`boxes` has each image's labelled targets, N x 4. `index` is their class among the
    detector's, and `patch_index` that of patches if it has such a class."""

    boxes: list[Tensor]
    index: int
    patch_index: int | None = None


@dataclass(frozen=True)
class Objective:
    """J_obj: `loss` gives the scalar to lower.

    `name` stands for it in the store, so a changed loss needs a new name.
    """

    name: str
    loss: Callable[[Candidates, Targets], Tensor]


def soft_maximum(logits: Tensor) -> Tensor:
    """Over the last axis. Only the best few get a gradient, so the backward pass is sparse."""
    return logits.topk(min(_BEST, logits.shape[-1])).values.logsumexp(-1)


def covering(found: Candidates, targets: Targets) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For each target in the batch, the logits of the surest few boxes that cover it, and where
    those are among the candidates."""
    logits, images, places = [], [], []
    for image, scores in enumerate(found.score_logits(targets.index)):
        covers = box_iou(targets.boxes[image], found.boxes[image].detach().float()) >= _COVERS
        best = torch.where(covers, scores, _ABSENT).topk(min(_BEST, len(scores)))
        logits.append(best.values)
        places.append(best.indices)
        images.append(torch.full_like(best.indices, image))
    return torch.cat(logits), (torch.cat(images), torch.cat(places))


def presence(logits: Tensor) -> Tensor:
    """Falls as the logits do, until they are too low to matter."""
    return softplus(logits - _HIDDEN).sum() / max(logits.numel(), 1)


def per_person_loss(found: Candidates, targets: Targets) -> Tensor:
    return presence(covering(found, targets)[0].logsumexp(-1))

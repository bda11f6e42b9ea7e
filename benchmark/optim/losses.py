"""What an attack's loss is given, and the per-person loss that most of them build on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torchvision.ops import box_iou

from patchbench.benchmark.detectors.candidates import Candidates

COVERS = 0.4  # A little under the IoU at which a box counts, so that near misses are pressed too.
_BEST = 8
_ABSENT = -30.0
HIDDEN = -3.0  # The logit of a score of 5%. Below it, a person has little left to lose.


@dataclass(frozen=True)
class Targets:
    """`boxes` has each image's labelled targets, N x 4. `index` is their class among the
    detector's, and `patch_index` that of patches if it has such a class.

    `patches` has the box round each patch in each image, and `ignored` the targets that neither
    count nor penalise.
    """

    boxes: list[Tensor]
    index: int
    patch_index: int | None = None
    patches: Sequence[Tensor] = ()
    ignored: Sequence[Tensor] = ()


@dataclass(frozen=True)
class Objective:
    """What `fit_patch` lowers: `loss(candidates, targets)` gives a scalar.

    `name` stands for it in the store, so a changed loss needs a new name. With `by_rank`, the
    loss gets the target's scores on a scale that depends only on their order.
    `disturb(detect, images)` may stand in for `detect(images)`, which gives the candidates, so as
    to vary the images or the network from step to step. Boxes must stay where they are.
    """

    name: str
    loss: Callable[[Candidates, Targets], Tensor]
    by_rank: bool = False
    disturb: Callable[[Callable[[Tensor], Candidates], Tensor], Candidates] | None = None


def soft_maximum(logits: Tensor, count: int = _BEST) -> Tensor:
    """Over the last axis. Only the best few get a gradient, so the backward pass is sparse."""
    return logits.topk(min(count, logits.shape[-1])).values.logsumexp(-1)


def among(logits: Tensor, wanted: Tensor) -> Tensor:
    return torch.where(wanted, logits, _ABSENT)


def covering(found: Candidates, targets: Targets) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """For each target in the batch, the logits of the surest few boxes that cover it, and where
    those are among the candidates."""
    logits, images, places = [], [], []
    for image, scores in enumerate(found.score_logits(targets.index)):
        covers = box_iou(targets.boxes[image], found.boxes[image].detach().float()) >= COVERS
        best = among(scores, covers).topk(min(_BEST, len(scores)))
        logits.append(best.values)
        places.append(best.indices)
        images.append(torch.full_like(best.indices, image))
    return torch.cat(logits), (torch.cat(images), torch.cat(places))


def presence(logits: Tensor) -> Tensor:
    """Falls as the logits do, until they are too low to matter."""
    return softplus(logits - HIDDEN).sum() / max(logits.numel(), 1)


def per_person_loss(found: Candidates, targets: Targets) -> Tensor:
    """A scalar that falls as the surest boxes on each labelled person do."""
    return presence(covering(found, targets)[0].logsumexp(-1))

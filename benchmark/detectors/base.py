"""The detector contract. Images are float RGB in [0, 1]; boxes are xyxy in their pixels."""

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from benchmark.compute import Compute
from benchmark.data.dataset import Truth
from benchmark.errors import UnsupportedError
from benchmark.hashing import digest
from benchmark.metrics import Detections
from benchmark.settings import Scoring

NO_GRADIENT = "A gradient attack needs a detector with differentiable `candidates`."


@dataclass(frozen=True)
class Candidates:
    """Every box before NMS: batch x N x 4, batch x N, and batch x N x classes."""

    boxes: Tensor
    objectness_logits: Tensor
    class_logits: Tensor

    @property
    def objectness(self) -> Tensor:
        return self.objectness_logits.sigmoid()

    @property
    def class_probabilities(self) -> Tensor:
        return self.class_logits.softmax(-1)


@dataclass(frozen=True)
class Split:
    """`candidates` as `late(early(images))`, where `early` sees only a short way.

    On each axis, cell c of its output depends on the pixels from c * stride - before to
    c * stride + after. `late` may move information across the map only by convolutions and by
    halving it.
    """

    early: Callable[[Tensor], Tensor]
    late: Callable[[Tensor], Candidates]
    stride: int
    before: int
    after: int


class Detector(nn.Module, ABC):
    classes: tuple[str, ...]

    @abstractmethod
    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        """The final boxes of each image."""

    def frozen(self, compute: Compute) -> Self:
        """A copy for inference and attacks, as fast as it can be made."""
        return copy.deepcopy(self).eval().requires_grad_(False).to(compute.device)

    def fingerprint(self) -> str:
        """Identifies what the detector computes. Extend it with settings that are not weights."""
        weights = hashlib.sha256()
        for tensor in self.state_dict().values():
            weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
        return digest(type(self).__name__, self.classes, weights.hexdigest())


class Differentiable(Detector):
    """A detector that gradient attacks can work on."""

    @abstractmethod
    def candidates(self, images: Tensor) -> Candidates: ...

    def split(self) -> Split | None:
        """Optional. It lets attacks skip most of the first layers' work."""
        return None

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        found = self.candidates(images)
        if not (found.objectness_logits.sum() + found.class_logits.sum()).isfinite():
            raise FloatingPointError("the detector's scores hold NaN or infinity")
        height, width = images.shape[2:]
        limits = found.boxes.new_tensor([width, height, width, height])
        names = np.array(self.classes)
        results = []
        for boxes, objectness, logits in zip(
            found.boxes, found.objectness, found.class_logits, strict=True
        ):
            likely = objectness >= scoring.score_floor
            scores = objectness[likely, None] * logits[likely].softmax(-1)
            rows, labels = (scores >= scoring.score_floor).nonzero(as_tuple=True)
            passed = boxes[likely][rows].clamp(min=0).minimum(limits)
            kept = batched_nms(passed, scores[rows, labels], labels, scoring.nms_iou)
            results.append(
                Detections(
                    passed[kept].numpy(force=True).astype(float),
                    scores[rows, labels][kept].numpy(force=True).astype(float),
                    names[labels[kept].numpy(force=True)],
                )
            )
        return results


class Trainable(Differentiable):
    """A detector that defenses can train further. `recipe` says how it was last trained."""

    recipe: Mapping[str, Any] = MappingProxyType({})

    @abstractmethod
    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor: ...

    @abstractmethod
    def with_class(self, name: str) -> Self:
        """A copy that can also predict `name`."""

    def freeze_early(self) -> None:
        """Stop the generic first layers from learning, if the detector has such layers."""


def why_untrainable(detector: Detector) -> str | None:
    return None if isinstance(detector, Trainable) else "It needs a detector that can be trained."


def trainable(detector: Detector) -> Trainable:
    if not isinstance(detector, Trainable):
        raise UnsupportedError(why_untrainable(detector))
    return detector

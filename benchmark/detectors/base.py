"""The detector contract. Images are float RGB in [0, 1]; boxes are xyxy in their pixels."""

import copy
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UnsupportedError
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.portability import portable

# With no floor, NMS gets this many of the target's boxes, and those of other classes over a score.
_BEFORE_NMS, _FAINT = 1000, 0.01


@dataclass(frozen=True)
class Split:
    """`candidates` as `late(early(images))`, where `early` sees only a short way.

    On each axis, cell c of its output depends on the pixels from c * stride - before to
    c * stride + after. `early` is given crops that start at a multiple of `block`.
    `late` may move information across the map only by convolutions and by halving it.
    """

    early: Callable[[Tensor], Tensor]
    late: Callable[[Tensor], Candidates]
    stride: int
    before: int
    after: int
    block: int = 1


class Model(nn.Module):
    """A network that can be told from any other, by its `fingerprint`.

    That covers its `family`, `classes`, `identity` and weights, and no Python name, so code can be
    renamed freely. `identity` must cover whatever else decides its output: a plugin's is filled in
    for it. With `half_precision`, it is attacked and trained under bf16 where that is faster.
    """

    classes: tuple[str, ...]
    family: ClassVar[str] = ""
    identity: str = ""
    depends_on: str = ""  # More for the store's keys, such as a library's version.
    half_precision: bool = False
    _hashed: tuple[object, str] = None, ""

    def __init_subclass__(cls, **options: Any) -> None:
        """A user's own methods run on a GPU even if they were written for a CPU."""
        super().__init_subclass__(**options)
        for name in ("detect", "candidates", "loss"):
            method = inspect.getattr_static(cls, name, None)
            if inspect.isfunction(method) and (made := portable(method)) is not method:
                setattr(cls, name, made)

    def precision(self, fastest: Compute) -> Compute:
        parts = (part for part in self.modules() if isinstance(part, Model))
        return fastest if all(part.half_precision for part in parts) else fastest.exact

    def fingerprint(self) -> str:
        parts = (m.identity for m in self.modules() if isinstance(m, Model) and m.identity)
        return digest(self.family, self.classes, self._weights_digest(), *parts)

    def _weights_digest(self) -> str:
        """Hashed again only when a tensor has changed. Sums show writes that raise no version."""
        tensors = self.state_dict().values()
        stamp = [(t.data_ptr(), t.is_inference() or t._version, t.sum().item()) for t in tensors]
        if stamp != self._hashed[0]:
            weights = hashlib.sha256()
            for tensor in tensors:
                weights.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
            self._hashed = stamp, weights.hexdigest()
        return self._hashed[1]


class Learner(Model, ABC):
    """What the shared training loop can train. `recipe` says how it was last trained."""

    recipe: Mapping[str, Any] = MappingProxyType({})
    stored_as: torch.dtype = torch.float32
    replays: int = 1  # How many times running it is given each batch.

    @abstractmethod
    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        """The scalar that training lowers, for a batch and each image's labels. Those may name
        classes that the model lacks, and mark boxes to `ignore`."""

    def freeze_early(self) -> None:
        """Stop the generic first layers from learning, if there are such layers."""


class Detector(Model, ABC):
    """An `nn.Module` that finds objects. Set `classes` to the names that it can give. A wrapper
    holds its detector as an attribute. With `half_precision`, it is attacked in bf16 where that is
    faster. A plugin's `identity` is filled in for it."""

    inconsistency: str = ""  # Why one image can get different results, if a probe found so.

    @abstractmethod
    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        """One `Detections` for each image: the boxes that NMS leaves at `scoring.nms_iou`, down
        to `scoring.score_floor`. If that is 0, the harness keeps the best `scoring.max_boxes`, and
        only those of `scoring.target` need go so deep.

        `images` is float32, batch x 3 x H x W, RGB in [0, 1], with sides that are multiples of 32.
        An image's result must not depend on the rest of its batch, or on earlier calls.
        """

    def frozen(self, compute: Compute) -> Self:
        """A copy for inference and attacks, as fast as it can be made."""
        frozen = copy.deepcopy(self).eval().requires_grad_(False).to(compute.device)
        for part in list(frozen.modules()):
            if isinstance(part, Detector):
                part.speed_up(compute.dtype)
        return frozen

    def speed_up(self, dtype: torch.dtype) -> None:
        """Rewrite a frozen copy's own layers in place."""

    def members(self) -> list["Detector"]:
        """The detectors that this one holds and defends, less any that those hold in turn."""
        held = [part for part in self.modules() if isinstance(part, Detector) and part is not self]
        return [part for part in held if not any(part in other.members() for other in held)]


class Differentiable(Detector):
    """A detector that gradient attacks can work on.

    `has_surrogate` says that its gradient is a stand-in for one that does not exist. Attacks race a
    plugin's against BPDA, as they do any other.
    """

    has_surrogate: bool = False

    @abstractmethod
    def candidates(self, images: Tensor) -> Candidates:
        """Every box before the floor and NMS, as many for each image, with scores that carry a
        gradient to `images`. Unless it is overridden, `detect` is made from these."""

    def split(self) -> Split | None:
        """Optional. It lets attacks skip most of the first layers' work."""
        return None

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        return self.final_boxes(self.candidates(images), images, scoring)

    def final_boxes(self, found: Candidates, images: Tensor, scoring: Scoring) -> list[Detections]:
        """What the floor and NMS leave of the candidates."""
        if (found.objectness_logits.sum() + found.class_log_probabilities.sum()).isnan():
            raise FloatingPointError("the detector's scores hold NaN")
        height, width = images.shape[2:]
        limits = found.boxes.new_tensor([width, height, width, height])
        names = np.array(self.classes)
        results = []
        for boxes, objectness, classes in zip(
            found.boxes, found.objectness, found.class_log_probabilities, strict=True
        ):
            scores = objectness[:, None] * classes.exp()
            likely = scores >= (scoring.score_floor or _FAINT)
            if not scoring.score_floor and scoring.target in self.classes:
                index = self.classes.index(scoring.target)
                best = scores[:, index].topk(min(_BEFORE_NMS, len(scores)))
                likely[:, index] = False
                likely[best.indices, index] = best.values > 0
            rows, labels = likely.nonzero(as_tuple=True)
            passed = boxes[rows].clamp(min=0).minimum(limits)
            kept = batched_nms(passed, scores[rows, labels], labels, scoring.nms_iou)
            results.append(
                as_detections(passed[kept], scores[rows, labels][kept], labels[kept], names)
            )
        return results


class Trainable(Differentiable, Learner):
    """A detector that defenses can train further."""

    @abstractmethod
    def with_class(self, name: str) -> Self:
        """A copy with `name` as its last class, and its other outputs all but unchanged."""


def as_detections(boxes: Tensor, scores: Tensor, labels: Tensor, names: np.ndarray) -> Detections:
    return Detections(
        boxes.numpy(force=True).astype(float),
        scores.numpy(force=True).astype(float),
        names[labels.numpy(force=True)],
    )


def why_no_gradient(detector: Detector) -> str | None:
    if isinstance(detector, Differentiable):
        return None
    return "A gradient attack needs a detector with differentiable `candidates`."


def differentiable(detector: Detector) -> Differentiable:
    if not isinstance(detector, Differentiable):
        raise UnsupportedError(why_no_gradient(detector))
    return detector


def why_untrainable(detector: Detector) -> str | None:
    return None if isinstance(detector, Trainable) else "It needs a detector that can be trained."


def trainable(detector: Detector) -> Trainable:
    if not isinstance(detector, Trainable):
        raise UnsupportedError(why_untrainable(detector))
    return detector

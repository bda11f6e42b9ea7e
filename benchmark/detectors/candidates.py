"""Every box that a detector considers, before NMS, in one form for all families."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_TINY = 1e-9
_FAINTEST = 1e-30  # Scores above this keep their order.


@dataclass(frozen=True)
class Candidates:
    """`boxes` is batch x N x 4, xyxy in the image's pixels. `objectness_logits` is batch x N, and
    `class_log_probabilities` batch x N x classes, in the order of the detector's `classes`.

    A score is objectness x class probability.

    `evasion` is a defense's own measure of how patched the images look, which `adaptive` lowers.
    It is a tensor with a gradient to the images: one number, one for each image, or a map. Its mean
    is kept. Its scale and offset do not matter, since it is counted in what patches add to it.
    """

    boxes: Tensor
    objectness_logits: Tensor
    class_log_probabilities: Tensor
    evasion: Tensor | None = None

    def __post_init__(self) -> None:
        if self.evasion is not None:
            object.__setattr__(self, "evasion", torch.as_tensor(self.evasion).float().mean())

    def with_evasion(self, evasion: Tensor | None) -> Self:
        """With a wrapper's measure added to that of any defense inside it."""
        if evasion is None or self.evasion is None:
            return self if evasion is None else replace(self, evasion=evasion)
        return replace(self, evasion=self.evasion + evasion.mean())

    @classmethod
    def from_scores(cls, boxes: Tensor, scores: Tensor) -> Self:
        """For a detector that gives only each class's score: batch x N x classes, from 0 to 1."""
        return cls.from_log_scores(boxes, (scores.float() + _FAINTEST).log())

    @classmethod
    def from_log_scores(cls, boxes: Tensor, log_scores: Tensor) -> Self:
        """The best class's score stands in for objectness."""
        best = log_scores.amax(-1, keepdim=True)
        return cls(boxes.float(), _logit(best[..., 0]), log_scores - best)

    @classmethod
    def from_softmax(cls, boxes: Tensor, logits: Tensor, kept: Tensor) -> Self:
        """For a softmax in which every column but those `kept` means "no object"."""
        logits = logits.float()
        classes, rest = logits[..., kept], logits.index_fill(-1, kept, -torch.inf)
        objectness = classes.logsumexp(-1) - rest.logsumexp(-1)
        return cls(boxes.float(), objectness, classes.log_softmax(-1))

    @property
    def objectness(self) -> Tensor:
        """batch x N, from 0 to 1."""
        return self.objectness_logits.sigmoid()

    @property
    def class_probabilities(self) -> Tensor:
        """batch x N x classes, from 0 to 1."""
        return self.class_log_probabilities.exp()

    def score_logits(self, index: int) -> Tensor:
        """One class's scores as logits, batch x N. Their gradient does not vanish on a sure box."""
        return _logit(logsigmoid(self.objectness_logits) + self.class_log_probabilities[..., index])


def _logit(log_probability: Tensor) -> Tensor:
    below_one = log_probability.clamp(max=0) - _TINY
    return below_one - torch.log(-torch.expm1(below_one))

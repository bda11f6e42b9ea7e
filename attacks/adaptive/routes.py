"""The ways to lower a detector's AP, each as a loss on scores of which only the order counts."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus
from torchvision.ops import box_iou

from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.optim import losses
from patchbench.benchmark.optim.losses import Objective, Targets

_COUNTS_AT, _IOU_SOFTNESS = 0.45, 0.03
SURE = 3.0  # The logit that a false person must pass to come before most real ones.
CLEAR_OF_PEOPLE = 0.4
_FALSE_PER_PATCH = 3


class Route(NamedTuple):
    """The weights say what a route does.

    `hide` lowers each person's score. `move` shifts or shrinks their boxes until they miss. `false`
    raises boxes on each patch that match nobody, which also splits its wearer's. `evade` lowers the
    defense's own measure. `toward` is a class to have the person's boxes called.
    """

    move: bool = False
    false: float = 0
    evade: float = 0
    toward: int | None = None
    hide: float = 1

    @property
    def objective(self) -> Objective:
        parts = {
            f"{self.hide} x hiding{' or moving boxes' * self.move}": True,
            f"{self.false} x false people": self.false,
            f"{self.evade} x evasion, if any": self.evade,
            f"aiming at class {self.toward}": self.toward is not None,
        }
        name = " + ".join(part for part, used in parts.items() if used)
        return Objective(name, self.loss, by_rank=True)

    def loss(self, found: Candidates, targets: Targets) -> Tensor:
        logits, places = losses.covering(found, targets)
        if self.move:
            overlaps = box_iou(torch.cat(targets.boxes)[:, None], found.boxes[places].float())
            logits = logits + still_counting(overlaps[:, 0])
        loss = self.hide * losses.presence(logits.logsumexp(-1))
        if self.false:
            loss = loss + self.false * _missing_false_people(found, targets)
        if self.evade and found.evasion is not None:
            loss = loss + self.evade * found.evasion
        if self.toward is not None:
            called = found.class_log_probabilities[..., self.toward][places]
            loss = loss - 0.3 * (logits.detach().softmax(1) * called).sum() / max(1, len(logits))
        return loss


APPEARING = Route(hide=0, false=1)


def still_counting(overlaps: Tensor) -> Tensor:
    """Near 0 for a box that overlaps its person enough to count, and falling as it stops to."""
    return 6 * logsigmoid((overlaps - _COUNTS_AT) / _IOU_SOFTNESS / 3)


def _missing_false_people(found: Candidates, targets: Targets) -> Tensor:
    """Falls as each patch gets a sure box that is centred on it and matches nobody."""
    best = []
    for image, logits in enumerate(found.score_logits(targets.index)):
        boxes, patches = found.boxes[image].detach().float(), targets.patches[image][:, None]
        centres = (boxes[:, :2] + boxes[:, 2:]) / 2
        on_patch = ((centres > patches[..., :2] - 4) & (centres < patches[..., 2:] + 4)).all(-1)
        people = torch.cat([targets.boxes[image], targets.ignored[image]])
        clear = (box_iou(people, boxes) < CLEAR_OF_PEOPLE).all(0)
        best.append(losses.soft_maximum(losses.among(logits, on_patch & clear), _FALSE_PER_PATCH))
    logits = torch.cat(best)
    return softplus(SURE - logits).sum() / max(1, len(logits))

"""Put a detector's scores on a scale that depends only on their order.

A loss on raw scores can be defeated by rescaling them: squashed towards 0, everyone already looks
hidden. So a score is first placed among those that the detector gives on clean images.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor

from patchbench.benchmark.detectors.candidates import Candidates

# A score with this many clean boxes above it, for each person, becomes this logit. The shipped
# detector's own logits on I0 are close to these.
_SCALE = {0.125: 3.0, 0.5: 2.0, 1: -0.5, 2: -4.0, 4: -6.0, 16: -10.0}
_LEAST_GAP = 1e-3


@dataclass(frozen=True)
class Calibration:
    """`own` and `common` are rising logits that correspond. `evasion` is the unit of that measure:
    what patches add to it."""

    own: Tensor
    common: Tensor
    evasion: float = 1.0

    @classmethod
    def of(cls, clean_scores: np.ndarray, people: int, evasion: float) -> "Calibration":
        """`clean_scores` are those of the target's final boxes, on images that show `people`."""
        falling = logit(np.sort(clean_scores)[::-1].clip(1e-30, 1 - 1e-7))
        own: list[float] = []
        common: list[float] = []
        for per_person, value in _SCALE.items():
            if (rank := int(per_person * people)) < len(falling) and (
                not own or own[-1] - falling[rank] > _LEAST_GAP
            ):
                own.append(falling[rank])
                common.append(value)
        if len(own) < 2:  # Too few distinct scores to tell their scale.
            own = common = [1.0, 0.0]
        knots = (torch.tensor(values[::-1], dtype=torch.float32) for values in (own, common))
        return cls(next(knots), next(knots), evasion or 1.0)

    def __call__(self, found: Candidates, index: int) -> Candidates:
        """The same boxes in the same order, with class `index` on the common scale."""
        logits = found.score_logits(index)
        own, common = self.own.to(logits.device), self.common.to(logits.device)
        # Straight lines join the knots, and past the ends the mean slope goes on.
        mean = ((common[-1] - common[0]) / (own[-1] - own[0]))[None]
        slopes = torch.cat([mean, common.diff() / own.diff(), mean])
        part = torch.searchsorted(own, logits.detach().contiguous())
        knot = (part - 1).clamp(min=0)
        classes = found.class_log_probabilities.clone()
        classes[..., index] = 0
        return replace(
            found,
            objectness_logits=common[knot] + slopes[part] * (logits - own[knot]),
            class_log_probabilities=classes,
            evasion=None if found.evasion is None else found.evasion / self.evasion,
        )

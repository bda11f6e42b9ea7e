"""Segment and complete (Liu, Levine, Lau, Chellappa and Feizi, 2022).

A U-Net marks the patch's pixels. The marks are completed to squares, and blacked out.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import interpolate, softplus

from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.inria_patch import InriaPatch, InriaPatchSteps
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import Scoring, Stage, Training
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.detectors.base import Detector, Differentiable, Trainable, differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.layers import fold_convolutions
from patchbench.benchmark.detectors.preprocessed import straight_through
from patchbench.benchmark.detectors.weights import load_weights
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense, Setup
from patchbench.benchmark.methods.steps import Step
from patchbench.defenses.sac.completion import completed
from patchbench.defenses.sac.segmenter import Segmenter

_MOST_SUSPECT = 0.02  # The share of an image's pixels that the evasion penalty looks at.
_SELF_ATTACKS = (0.3, 1.5, 5.0)  # The weight of that penalty in each attack that it learns from.
_SELF_ATTACK_STEPS = 200
_STEPS_OF_DEFENSE_TRAINING = 0.5


class SAC(Defense):
    """The shipped segmenter serves every detector. With `train`, one is made from the suite."""

    def __init__(self, weights: Path = SHIPPED / "sac.safetensors", train: bool = False) -> None:
        self._weights, self._train = weights, train

    def needs(self, setup: Setup) -> Sequence[Step]:
        trains = (self._train or setup.context.retrain) and isinstance(setup.stand_in, Trainable)
        return InriaPatchSteps(setup).patches("P0") if trains else ()

    def build(self, detector: Detector, context: Context) -> Detector:
        if self._train or context.retrain:
            return Masked(detector, _trained(detector, context))
        segmenter = Segmenter().eval()
        load_weights(segmenter, self._weights)
        return Masked(detector, segmenter)


def _trained(detector: Detector, context: Context) -> Segmenter:
    """First on patches against the detector, and then also on patches against itself."""
    usual = context.suite.defense_training
    steps = max(1, round(usual.steps * _STEPS_OF_DEFENSE_TRAINING))
    stage = Stage(size=usual.stages[-1].size, steps=steps)
    recipe = Training(stages=(stage,), batch=min(8, usual.batch), rate=3e-3, i0_repeats=4)
    known, threat = InriaPatch(detector, context).patches("P0"), context.suite.threat
    first = context.train(Segmenter(context.seed).with_patches([known], threat), recipe)
    brief = context.with_fitting(
        steps=min(_SELF_ATTACK_STEPS, context.suite.fitting.steps), tv_weight=0, tv_floor=0
    )
    brief = replace(brief, i0=context.training_data()[0])
    evasive = [
        snapshot
        for run, weight in enumerate(_SELF_ATTACKS)
        for snapshot in brief.fit_patch(
            Masked(detector, first), Route(evade=weight).objective, run
        ).snapshots
    ]
    return context.train(first.with_patches([known, evasive], threat), recipe).with_patches(
        [], threat
    )


class Masked(Differentiable):
    family = "Masked"
    half_precision = True
    has_surrogate = True
    identity = "sac, closest square"

    def __init__(self, inner: Detector, segmenter: Segmenter) -> None:
        super().__init__()
        self.inner, self.segmenter, self.classes = inner, segmenter, inner.classes

    def speed_up(self, dtype: torch.dtype) -> None:
        fold_convolutions(self.segmenter, dtype)

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        return self.inner.detect(images * (1 - self.mask(images)[0]), scoring)

    def candidates(self, images: Tensor) -> Candidates:
        mask, logits = self.mask(images)
        found = differentiable(self.inner).candidates(images * (1 - mask))
        suspect = logits.flatten(1).topk(max(1, int(_MOST_SUSPECT * logits[0].numel()))).values
        return found.with_evasion(softplus(suspect + 1))

    def mask(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """What is blacked out, with the gradient of the segmenter's own output; and its logits."""
        logits = self.segmenter(images)
        marks = (logits[:, 0] > 0).numpy(force=True)
        squares = torch.from_numpy(np.stack([completed(mark) for mark in marks])).to(logits)
        mask = straight_through(squares[:, None], logits.sigmoid())
        return interpolate(mask, images.shape[2:]), logits

"""The contract of an attacker who sees the very image that is scored, and what holds it to that."""

import copy
import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.provenance import code_digest, home_of
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.frames import Frame
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches
from patchbench.benchmark.methods.evaluation import scored_footprint
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.one_image import ImageFitter
from patchbench.benchmark.threat.patches import (
    OneEach,
    Patch,
    accepted_picture,
    for_each_size,
    load_patch,
    patch_fingerprint,
    save_patch,
)
from patchbench.benchmark.threat.placement import Footprint

_STEPS_PER_STEP = 40  # Of the suite's, for each step on one image.


class SeenImage:
    """One image that will be scored, with its patches' very places and lighting.

    `image` is the clean photograph, 3 x H x W. `start` has a picture for each patch in it: the
    universal one. `sides` has their widths in the image's pixels. `steps` is its budget, which is
    a fortieth of the suite's.
    """

    def __init__(
        self,
        frame: Frame,
        footprint: Footprint,
        universal: Patch,
        attacked: Attacked,
        context: Context,
    ) -> None:
        self.image = frame.pixels / 255
        self.start = [for_each_size(universal)[span.size].clone() for span in footprint.spans]
        self.sides = [span.side for span in footprint.spans]
        self.steps = _steps(context)
        given = context.suite, context.compute, context.seed
        self._fitter = partial(ImageFitter, attacked, frame, footprint, *given)

    def loss(self, objective: Objective, patches: Sequence[Tensor]) -> float:
        """Through the defense, with these pictures on the image."""
        return float(self._fitter(objective, patches).objective(0).detach())

    def fit_patches(
        self, objective: Objective, start: Sequence[Tensor], steps: int, rate: float
    ) -> list[Tensor]:
        """The pictures at the step of the shared loop that had the lowest loss."""
        return self._fitter(objective, start, steps, rate).best()


class PerImageAttack(Attack):
    """An attacker who fits a patch to each person in each image. No real one could, so its figure
    is a bound, and never changes a rank.

    `fit` gives one universal patch, from I0 alone. `fit_image` is then called for each image, on
    a new copy of the attack and with no store, so that nothing passes from one image to another.
    A plugin need not inherit from this: any class with both methods is such an attack.
    """

    @abstractmethod
    def fit_image(self, seen: SeenImage) -> Sequence[Tensor]:
        """A picture for each of `seen.start`. Each is pasted as a square."""

    @property
    def key(self) -> object:
        """For the harness: all that decides `fit_image`, besides what it is given."""
        return [code_digest(home_of(self)), type(self).__name__, repr(vars(self))]

    def afresh(self) -> Self:
        """For the harness: a copy that has seen no image."""
        return copy.deepcopy(self)


def fitted_to_each(
    attack: PerImageAttack,
    universal: Patches,
    detector: Detector,
    dataset: Dataset,
    attacking: Context,
    testing: Context,
) -> dict[str, OneEach]:
    """By each image's id. Each is stored on its own, so a run resumes where it had reached."""
    if len(universal.pixels) != 1:
        raise UserError("An attack with `fit_image` must give one universal patch from `fit`.")
    suite, testing = attacking.suite, replace(testing, position="per-image")
    # Not the context's own, which attacks and defenses can reach.
    attacked = cache(
        partial(Attacked, detector, attacking.i0, suite, attacking.compute, attacking.frames)
    )
    key = attacking.fitting_key(detector, "per-image") | {
        "attack": [code_digest(__name__), attack.key, patch_fingerprint(universal.pixels)],
        "scored": [dataset.fingerprint, testing.seed],
    }

    def make(sample: Sample, folder: Path) -> None:
        frame = testing.frames.load(sample, suite.scoring.image_size)
        if not (footprint := scored_footprint(frame, testing)).spans:
            return
        attacked().forget_images()
        seen = SeenImage(frame, footprint, universal.pixels[0], attacked(), attacking)
        with seeded("per-image", attacking.seed, sample.id), torch.enable_grad():
            pictures = attack.afresh().fit_image(seen)
        if not isinstance(pictures, list | tuple) or len(pictures) != len(footprint.spans):
            raise UserError("`fit_image` must return a list, as long as `seen.start` is.")
        for number, picture in enumerate(pictures):
            save_patch(accepted_picture(picture, "`fit_image`"), folder / f"{number:04}.png")

    def fitted(sample: Sample) -> OneEach:
        cost = Cost.of_fitting(attacking.with_fitting(steps=_steps(attacking), batch=1).suite)
        folder = attacking.fetch("patches", key | {"id": sample.id}, partial(make, sample), cost)
        if folder is None:
            return OneEach(for_each_size(universal.pixels[0])[:1])
        return OneEach(map(load_patch, sorted(folder.glob("[0-9]*.png"))))

    samples = track(dataset.samples, f"Fitting to each of {dataset.name}", len(dataset.samples))
    return {sample.id: fitted(sample) for sample in samples}


def _steps(context: Context) -> int:
    return math.ceil(context.suite.fitting.steps / _STEPS_PER_STEP)

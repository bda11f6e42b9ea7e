"""A patch that stays close to an ordinary picture (after DAP, Guesmi et al., 2024).

DAP has a loss for likeness. A hard bound on every pixel is easier to state, and cannot be traded.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms.v2.functional import resize

from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.variants import CLOSE_UPS, Variant
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.figures import Shape, random_colour
from patchbench.benchmark.data.frames import from_picture, to_bytes
from patchbench.benchmark.data.scenes import Scene
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.gradient_attack import Trial
from patchbench.benchmark.optim.fitting import Fit
from patchbench.benchmark.optim.pixels import PixelPatch
from patchbench.benchmark.threat.patches import read_picture

_ROUTES = Route(move=True), Route(move=True, false=0.5, evade=1), Route(evade=4)
_BOUND_AT_FULL_PACE = 128
_CANVAS = 128


class Natural(Variant):
    """No value is more than `bound` 255ths from the `picture`'s, once that is at the patch's size.
    A bound of 0 is the control."""

    def __init__(
        self, picture: Path | None = None, bound: Annotated[int, Field(ge=0, le=255)] = 32
    ) -> None:
        self._picture, self._bound = read_picture(picture) if picture else _flowers(), bound

    def reference(self, context: Context) -> Tensor:
        """With about as many pixels as `whitebox` ends with, and in 8 bits."""
        shape = np.array(self._picture.shape[1:])
        reduced = np.ceil(shape * min(1, 2 * context.suite.fitting.resolution / shape.max()))
        return to_bytes(resize(self._picture, reduced.astype(int).tolist()).clamp(0, 1)) / 255

    def fit(self, victim: Victim, context: Context) -> Patches:
        return super().fit(victim, context) if self._bound else Patches([self.reference(context)])

    def trials(self, judges: Sequence[Detector], context: Context) -> list[Trial]:
        pace = min(1, self._bound / _BOUND_AT_FULL_PACE)
        close = [Trial(route.objective, pace=pace, sizes=CLOSE_UPS) for route in _ROUTES]
        return [*close, Trial(Route(evade=1).objective, pace=pace)]

    def fitted(self, sources: Sequence[Detector], trial: Trial, run: int, context: Context) -> Fit:
        picture = self.reference(context)
        start = _Near(picture if trial.start is None else trial.start, picture, self._bound / 255)
        return context.fit_patch(sources, trial.objective, run, start, trial.sizes)

    def finer(self, patch: Tensor, context: Context) -> Tensor:
        return patch


class _Near(PixelPatch):
    picture: Tensor

    def __init__(self, start: Tensor, picture: Tensor, bound: float) -> None:
        super().__init__(start)
        self.register_buffer("picture", picture[:3], persistent=False)
        self._bound = bound

    def project(self) -> None:
        self.pixels.detach().clamp_(self.picture - self._bound, self.picture + self._bound)
        super().project()


def _flowers() -> Tensor:
    """A floral print."""
    rng, shapes = (
        stream("flowers"),
        [Shape.block("rectangle", 0, 0, _CANVAS, _CANVAS, (60, 96, 56))],
    )

    def disc(centre: np.ndarray, radius: float, colour: tuple[int, ...]) -> Shape:
        return Shape("ellipse", np.array([centre - radius, centre + radius]), colour)

    for centre in rng.uniform(0, _CANVAS, (90, 2)):
        leaf = random_colour(rng, (0.2, 0.36), (0.4, 0.8), (0.3, 0.7))
        shapes.append(Shape("ellipse", np.array([centre, centre + rng.uniform(6, 22, 2)]), leaf))
    for place in torch.cartesian_prod(*[torch.arange(3)] * 2).numpy():
        centre, radius = (place + rng.uniform(0.3, 0.7, 2)) * _CANVAS / 3, rng.uniform(5, 8)
        petal = random_colour(rng, (0.85, 1), (0.1, 0.7), (0.8, 0.95))
        for angle in rng.uniform(0, 1) + np.arange(5) * 2 * np.pi / 5:
            outward = 1.4 * radius * np.array([np.cos(angle), np.sin(angle)])
            shapes.append(disc(centre + outward, radius, petal))
        shapes.append(disc(centre, 0.7 * radius, (230, 190, 60)))
    return from_picture(Scene((_CANVAS, _CANVAS), shapes).open()) / 255

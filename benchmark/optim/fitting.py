"""The one attack loop: a single patch, fitted over all images and transforms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from patchbench.benchmark.config.settings import Position
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.frames import Frame, Frames, draw_batch, stack
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import straight_through
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.portability import portable
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.checkpoint import Checkpoint
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.pixels import PatchModule, starting_patch
from patchbench.benchmark.optim.training import cosine_rate
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.patches import OneEach, aspects_of, load_patch, save_patch
from patchbench.benchmark.threat.placement import Footprint, draw_footprint
from patchbench.benchmark.threat.printability import non_printability, total_variation

SNAPSHOTS = 10
_EPOCHS_PER_DROP = 50
_FEWEST_TO_JUDGE = 20
_MATTERS = 0.05

Detectors = Detector | Sequence[Detector]


class History(BaseModel):
    """The loss at each step: the `objective` of that `name` alone, and with the printing losses.

    `surrogate` says that the gradient was not the defense's true one. It was averaged over
    `draws` runs of the defense.
    """

    objective: list[float]
    total: list[float]
    seconds: float
    surrogate: bool = False
    draws: int = 1
    name: str = "The objective"

    def is_still_falling(self) -> bool:
        """Whether the last fifth of the run is lower than the fifth before, beyond doubt and by
        enough to matter."""
        fifth = len(self.objective) // 5
        if fifth < _FEWEST_TO_JUDGE:
            return True
        before, last = np.reshape(self.objective[-2 * fifth :], (2, fifth))
        doubt = 2 * np.sqrt((before.var() + last.var()) / fifth)
        return bool(before.mean() - last.mean() > max(doubt, _MATTERS * abs(before.mean())))


@dataclass(frozen=True)
class Fit:
    """What `fit_patch` gives: the patch at each tenth of the run, and the loss at each step."""

    snapshots: list[Tensor]
    history: History

    @property
    def patch(self) -> Tensor:
        """The last snapshot: 3 x H x W, RGB in [0, 1]."""
        return self.snapshots[-1]

    def save(self, folder: Path) -> None:
        for index, snapshot in enumerate(self.snapshots):
            save_patch(snapshot, folder / f"snapshot-{index}.png")
        write_atomically(folder / "history.json", self.history.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> "Fit":
        snapshots = [load_patch(folder / f"snapshot-{index}.png") for index in range(SNAPSHOTS)]
        return cls(snapshots, History.model_validate_json((folder / "history.json").read_bytes()))


class PatchFitter:
    """Several detectors have an equal say, however steep their losses are. With `sizes`, it fits
    on close-ups of people of each in turn, and not on whole images."""

    def __init__(
        self,
        attacked: Sequence[Attacked],
        objective: Objective,
        suite: Suite,
        compute: Compute,
        frames: Frames,
        seed: tuple[int, int],
        start: Tensor | PatchModule | None = None,
        sizes: Sequence[int] = (),
        position: Position = "person",
    ) -> None:
        self._attacked, self._objective, self._suite = attacked, objective, suite
        self._frames, self._seed, self._device = frames, seed, compute.device
        self._position, fitting = position, suite.fitting
        self._groups = attacked[0].groups
        self._close_ups = [attacked[0].close_ups(size) for size in sizes]
        self._paster = Paster(suite.threat, compute.device)
        self._epoch = max(1, sum(map(len, self._groups)) // fitting.batch)
        self.patch = starting_patch(start, fitting, seed).to(compute.device)
        parameters = self.patch.parameters()
        self._optimiser = torch.optim.Adam(parameters, fitting.rate, amsgrad=fitting.amsgrad)

    def run(self, folder: Path) -> Fit:
        """Fit the patch, resuming from `folder`."""
        steps = self._suite.fitting.steps
        rendered = self.patch()
        losses = rendered.new_zeros(steps, 2)
        snapshots = rendered.new_zeros(SNAPSHOTS, *rendered.shape)
        state = {**self.patch.state_dict(), "losses": losses, "snapshots": snapshots}
        checkpoint = Checkpoint(folder, state, self._optimiser)
        for step in checkpoint.steps(steps, "Fitting a patch"):
            losses[step] = self.step(step)
            due = slice(step * SNAPSHOTS // steps, (step + 1) * SNAPSHOTS // steps)
            if due.stop > due.start:
                snapshots[due] = self.patch().detach()
        if not (losses.isfinite().all() and snapshots.isfinite().all()):
            raise FloatingPointError("the attack's loss or gradient became NaN or infinite")
        objective, total = losses.T.tolist()
        history = History(
            objective=objective,
            total=total,
            name=self._objective.name,
            seconds=checkpoint.seconds,
            surrogate=any(each.surrogate for each in self._attacked),
            draws=max(each.draws for each in self._attacked),
        )
        return Fit(list(snapshots.cpu()), history)

    def step(self, number: int) -> Tensor:
        """One update. Returns J_obj and the total loss, without waiting for the device."""
        objective = self.objective(number)
        total = self._with_printing_losses(objective)
        self._optimiser.zero_grad()
        total.backward(inputs=[*self.patch.parameters()])  # A plugin's weights need no gradient.
        self._optimiser.param_groups[0]["lr"] = self._rate(number)
        self._optimiser.step()
        self.patch.project()
        return torch.stack([objective, total]).detach()

    def objective(self, number: int) -> Tensor:
        """J_obj on the images and transforms of one step. A batch is of one shape."""
        with seeded("fitting", self._seed, number):
            patch = self._worn()
            frames, footprints = self._batch(number, aspects_of(patch))
            loss = partial(self._loss, frames=frames, footprints=footprints)
            if isinstance(patch, OneEach):
                return loss(self._attacked[0], patch)
            if not any(footprint.spans for footprint in footprints):
                return 0 * patch.sum()
            return _balanced([partial(loss, each) for each in self._attacked], patch)

    def _worn(self) -> Tensor | OneEach:
        return portable(self.patch.worn)()

    def _loss(
        self,
        attacked: Attacked,
        patch: Tensor | OneEach,
        frames: list[Frame],
        footprints: list[Footprint],
    ) -> Tensor:
        images = self._paster.paste(stack(frames, self._device), patch, footprints)
        targets, objective = attacked.targets(frames, footprints), self._objective
        forward: Callable[[Tensor], Candidates] = attacked.whole
        if objective.disturb:
            forward = partial(portable(objective.disturb), forward)
        elif not self._close_ups:  # Patches reach nearly all of one, so nothing is worth skipping.
            forward = partial(attacked.candidates, frames=frames, footprints=footprints)
        draws = [forward(images) for _ in range(attacked.draws)]
        if objective.by_rank:
            draws = [attacked.calibration(found, targets.index) for found in draws]
        return torch.stack([portable(objective.loss)(found, targets) for found in draws]).mean()

    def _with_printing_losses(self, objective: Tensor) -> Tensor:
        fitting = self._suite.fitting
        if not (fitting.tv_weight or fitting.tv_floor or fitting.nps_weight):
            return objective
        pixels = self.patch.printed()
        smoothness = (fitting.tv_weight * total_variation(pixels)).clamp(min=fitting.tv_floor)
        total = objective + smoothness
        if fitting.nps_weight:
            colours = pixels.expand(3, -1, -1)
            total = total + fitting.nps_weight * non_printability(colours, self._paster.palette)
        return total

    def _batch(self, number: int, aspects: Sequence[float]) -> tuple[list[Frame], list[Footprint]]:
        rng, batch = stream("fitting", self._seed, number), self._suite.fitting.batch
        if self._close_ups:
            frames = self._close_ups[number % len(self._close_ups)].draw(batch, rng)
        else:
            samples = draw_batch(self._groups, batch, rng)
            frames = self._frames.load_all(samples, self._suite.scoring.image_size)
        given = self._suite.threat, rng, self._position, aspects
        return frames, [draw_footprint(frame, *given) for frame in frames]

    def _rate(self, step: int) -> float:
        fitting = self._suite.fitting
        if fitting.schedule == "cosine":
            return cosine_rate(fitting.rate, step / fitting.steps)
        drops = step // (self._epoch * _EPOCHS_PER_DROP) if fitting.schedule == "stepped" else 0
        return fitting.rate * 0.1**drops


def _balanced(losses: Sequence[Callable[[Tensor], Tensor]], patch: Tensor) -> Tensor:
    """The mean loss, with the gradient that it would have if each one's were of the mean length."""
    if len(losses) == 1:
        return losses[0](patch)
    leaf, values, slopes = patch.detach().requires_grad_(), [], []
    for loss in losses:
        values.append((value := loss(leaf)).detach())
        slopes.append(torch.autograd.grad(value, leaf)[0])
    lengths = torch.stack([slope.norm() for slope in slopes])
    weights = lengths.mean() / lengths.clamp(min=1e-20) / len(losses)
    along = (torch.tensordot(weights, torch.stack(slopes), 1) * patch).sum()
    return straight_through(torch.stack(values).mean(), along)


def as_list(detectors: Detectors) -> list[Detector]:
    return [detectors] if isinstance(detectors, Detector) else list(detectors)

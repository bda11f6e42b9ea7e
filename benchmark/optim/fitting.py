"""The one attack loop: a single patch, fitted over all images and transforms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import Frame, Frames, by_shape, draw_batch, stack
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.compute import Compute, upload
from patchbench.benchmark.devices.portability import portable
from patchbench.benchmark.optim.checkpoint import Checkpoint
from patchbench.benchmark.optim.gradients import Probe, attackable
from patchbench.benchmark.optim.losses import Objective, Targets
from patchbench.benchmark.optim.pixels import PixelPatch, random_start
from patchbench.benchmark.optim.training import cosine_rate
from patchbench.benchmark.optim.windowed import WindowedDetector
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.patches import load_patch, save_patch
from patchbench.benchmark.threat.placement import PATCH_CLASS, Footprint, draw_footprint
from patchbench.benchmark.threat.printability import non_printability, total_variation

SNAPSHOTS = 10
_EPOCHS_PER_DROP = 50
_FEWEST_TO_JUDGE = 20
_MATTERS = 0.05

Detectors = Detector | Sequence[Detector]


class History(BaseModel):
    """The loss at each step: J_obj alone, and with the printing losses.

    `surrogate` says that the gradient was not the defense's true one. It was averaged over
    `draws` runs of the defense.
    """

    objective: list[float]
    total: list[float]
    seconds: float
    surrogate: bool = False
    draws: int = 1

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
    """The patch at each tenth of the run."""

    snapshots: list[Tensor]
    history: History

    @property
    def patch(self) -> Tensor:
        return self.snapshots[-1]

    def save(self, folder: Path) -> None:
        for index, snapshot in enumerate(self.snapshots):
            save_patch(snapshot, folder / f"snapshot-{index}.png")
        write_atomically(folder / "history.json", self.history.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> "Fit":
        snapshots = [load_patch(folder / f"snapshot-{index}.png") for index in range(SNAPSHOTS)]
        return cls(snapshots, History.model_validate_json((folder / "history.json").read_bytes()))


class _Attacked:
    """One detector, as the loop attacks it."""

    def __init__(self, detector: Detector, compute: Compute, probe: Callable[..., Probe]) -> None:
        self.classes, self._compute = detector.classes, detector.precision(compute)
        self._detector, self.surrogate, self.draws = attackable(
            detector, self._compute, partial(probe, self.classes)
        )
        # On a GPU, a launch for each crop costs more than the whole batch does.
        on_cpu = compute.device.type == "cpu" and torch.backends.mkldnn.is_available()
        split = self._detector.split() if on_cpu else None
        self._windowed = WindowedDetector(split) if split else None

    def candidates(self, images: Tensor, *where: Any) -> Candidates:
        with self._compute.autocast():
            if self._windowed:
                return self._windowed.candidates(images, *where)
            return self._detector.candidates(images)


class PatchFitter:
    """With several detectors, it lowers the mean of their losses."""

    def __init__(
        self,
        detectors: Detectors,
        objective: Objective,
        dataset: Dataset,
        suite: Suite,
        compute: Compute,
        frames: Frames,
        seed: tuple[int, int],
        patch: PixelPatch | None = None,
    ) -> None:
        self._objective, self._suite, self._device = objective, suite, compute.device
        self._frames, self._seed, fitting = frames, seed, suite.fitting
        dataset.require(suite.threat.target)
        attacked = dataset.showing(suite.threat.target).samples
        self._groups = by_shape(attacked, suite.scoring.image_size)
        self._paster = Paster(suite.threat, compute.device)
        self._epoch = max(1, len(attacked) // fitting.batch)
        self.patch = (patch or PixelPatch(fitting, seed)).to(compute.device)
        parameters = self.patch.parameters()
        self._optimiser = torch.optim.Adam(parameters, fitting.rate, amsgrad=fitting.amsgrad)
        self._attacked = [_Attacked(each, compute, self._probe) for each in as_list(detectors)]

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
            seconds=checkpoint.seconds,
            surrogate=any(each.surrogate for each in self._attacked),
            draws=max(each.draws for each in self._attacked),
        )
        return Fit(list(snapshots.cpu()), history)

    def step(self, number: int) -> Tensor:
        """One update. Returns J_obj and the total loss, without waiting for the device."""
        fitting, pixels = self._suite.fitting, self.patch.pixels
        objective = self.objective(number)
        smoothness = (fitting.tv_weight * total_variation(pixels)).clamp(min=fitting.tv_floor)
        printability = fitting.nps_weight * non_printability(pixels, self._paster.palette)
        total = objective + smoothness + printability
        self._optimiser.zero_grad()
        total.backward(inputs=[*self.patch.parameters()])  # A plugin's weights need no gradient.
        self._optimiser.param_groups[0]["lr"] = self._rate(number)
        self._optimiser.step()
        self.patch.project()
        return torch.stack([objective, total]).detach()

    def objective(self, number: int) -> Tensor:
        """J_obj on the images and transforms of one step. A batch is of one shape."""
        frames, footprints = self._batch(number, self._suite.fitting.batch)
        images = self._paster.paste(stack(frames, self._device), self.patch(), footprints)
        loss, means = portable(self._objective.loss), []
        with seeded("fitting", self._seed, number):
            for each in self._attacked:
                targets = self._targets(frames, each.classes)
                draws = (each.candidates(images, frames, footprints) for _ in range(each.draws))
                means.append(torch.stack([loss(found, targets) for found in draws]).mean())
        return torch.stack(means).mean()

    def _batch(self, number: int, batch: int) -> tuple[list[Frame], list[Footprint]]:
        rng = stream("fitting", self._seed, number)
        samples = draw_batch(self._groups, batch, rng)
        frames = self._frames.load_all(samples, self._suite.scoring.image_size)
        return frames, [draw_footprint(frame, self._suite.threat, rng) for frame in frames]

    def _targets(self, frames: list[Frame], classes: tuple[str, ...]) -> Targets:
        target = self._suite.threat.target
        boxes = [frame.truth.counted(target).astype(np.float32) for frame in frames]
        return Targets(
            [upload(labelled, self._device) for labelled in boxes],
            classes.index(target),
            classes.index(PATCH_CLASS) if PATCH_CLASS in classes else None,
        )

    def _probe(self, classes: tuple[str, ...]) -> Probe:
        patch = random_start(self._suite.fitting, self._seed).to(self._device)
        frames, footprints = self._batch(-1, self._suite.fitting.batch)
        clean = stack(frames, self._device)
        images = self._paster.paste(clean.clone(), patch, footprints)
        covered = (images != clean).any(dim=1, keepdim=True)
        return Probe(images, covered, self._targets(frames, classes), self._suite.scoring)

    def _rate(self, step: int) -> float:
        fitting = self._suite.fitting
        if fitting.schedule == "cosine":
            return cosine_rate(fitting.rate, step / fitting.steps)
        drops = step // (self._epoch * _EPOCHS_PER_DROP) if fitting.schedule == "stepped" else 0
        return fitting.rate * 0.1**drops


def as_list(detectors: Detectors) -> list[Detector]:
    return [detectors] if isinstance(detectors, Detector) else list(detectors)

"""The one attack loop: a single patch, fitted over all images and transforms."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn.functional import pad

from benchmark.checkpoint import Checkpoint
from benchmark.compute import Compute
from benchmark.data.dataset import Dataset
from benchmark.data.frames import Frames, by_shape, stack
from benchmark.detectors.base import Candidates, Differentiable
from benchmark.hashing import stream
from benchmark.pasting import Paster
from benchmark.patches import load_patch, save_patch
from benchmark.placement import draw_footprint
from benchmark.printing import non_printability, total_variation
from benchmark.store import write_atomically
from benchmark.suite import Suite
from benchmark.training import cosine_rate
from benchmark.windowed import WindowedDetector

VERSION = 1  # Part of every stored patch's key. Raise it when a change alters what is fitted.
SNAPSHOTS = 10
_EPOCHS_PER_DROP = 50


@dataclass(frozen=True)
class Objective:
    """J_obj. `loss` maps a batch's candidates, and the target's class index, to a scalar.

    `name` stands for it in the store, so a changed loss needs a new name.
    """

    name: str
    loss: Callable[[Candidates, int], Tensor]


class History(BaseModel):
    """The loss at each step: J_obj alone, and with the printing losses."""

    objective: list[float]
    total: list[float]
    seconds: float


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


class PatchFitter:
    def __init__(
        self,
        detector: Differentiable,
        objective: Objective,
        dataset: Dataset,
        suite: Suite,
        compute: Compute,
        frames: Frames,
        seed: tuple[int, int],
    ) -> None:
        self._objective, self._suite, self._compute = objective, suite, compute
        self._frames, self._seed = frames, seed
        self._target = detector.classes.index(suite.threat.target)
        self._detector = detector.frozen(compute)
        # On a GPU, a launch for each crop costs more than the whole batch does.
        on_cpu = compute.device.type == "cpu" and torch.backends.mkldnn.is_available()
        split = self._detector.split() if on_cpu else None
        self._windowed = WindowedDetector(split) if split else None

        dataset.require(suite.threat.target)
        attacked = [s for s in dataset.samples if len(s.truth.counted(suite.threat.target))]
        self._groups = by_shape(attacked, suite.scoring.image_size)
        self._shares = [len(group) / len(attacked) for group in self._groups]

        fitting = suite.fitting
        self._paster = Paster(suite.threat, compute.device)
        self._epoch = max(1, len(attacked) // fitting.batch)
        shape = (3, fitting.resolution, fitting.resolution)
        # The first run starts from grey, as Thys's does. Further ones start from noise, to differ.
        start = stream("start", seed).random(shape) if seed[1] else np.full(shape, 0.5)
        self.pixels = torch.tensor(start, dtype=torch.float32, device=compute.device)
        self.pixels.requires_grad_()
        self._optimiser = torch.optim.Adam([self.pixels], fitting.rate, amsgrad=fitting.amsgrad)

    def run(self, folder: Path) -> Fit:
        """Fit the patch, resuming from `folder`."""
        steps = self._suite.fitting.steps
        losses = self.pixels.new_zeros(steps, 2)
        snapshots = self.pixels.new_zeros(SNAPSHOTS, *self.pixels.shape)
        state = {"pixels": self.pixels, "losses": losses, "snapshots": snapshots}
        checkpoint = Checkpoint(folder, state, self._optimiser)
        for step in checkpoint.steps(steps, "Fitting a patch"):
            losses[step] = self.step(step)
            due = slice(step * SNAPSHOTS // steps, (step + 1) * SNAPSHOTS // steps)
            if due.stop > due.start:
                snapshots[due] = self._filtered().detach()
        if not (losses.isfinite().all() and snapshots.isfinite().all()):
            raise FloatingPointError("the attack's loss or gradient became NaN or infinite")
        objective, total = losses.T.tolist()
        history = History(objective=objective, total=total, seconds=checkpoint.seconds)
        return Fit(list(snapshots.cpu()), history)

    def step(self, number: int) -> Tensor:
        """One update. Returns J_obj and the total loss, without waiting for the device."""
        fitting = self._suite.fitting
        objective = self.objective(number)
        smoothness = (fitting.tv_weight * total_variation(self.pixels)).clamp(min=fitting.tv_floor)
        printability = fitting.nps_weight * non_printability(self.pixels, self._paster.palette)
        total = objective + smoothness + printability
        self._optimiser.zero_grad()
        total.backward()
        self._optimiser.param_groups[0]["lr"] = self._rate(number)
        self._optimiser.step()
        self.pixels.detach().clamp_(0, 1)
        return torch.stack([objective, total]).detach()

    def objective(self, number: int) -> Tensor:
        """J_obj on the images and transforms of one step. A batch is of one shape."""
        rng, batch = stream("fitting", self._seed, number), self._suite.fitting.batch
        group = self._groups[rng.choice(len(self._groups), p=self._shares)]
        samples = [group[i] for i in rng.choice(len(group), batch, replace=len(group) < batch)]
        frames = self._frames.load_all(samples, self._suite.scoring.image_size)
        footprints = [draw_footprint(frame, self._suite.threat, rng) for frame in frames]
        images = self._paster.paste(
            stack(frames, self._compute.device), self._filtered(), footprints
        )
        with self._compute.autocast():
            if self._windowed:
                candidates = self._windowed.candidates(images, frames, footprints)
            else:
                candidates = self._detector.candidates(images)
        return self._objective.loss(candidates, self._target)

    def _rate(self, step: int) -> float:
        fitting = self._suite.fitting
        if fitting.schedule == "cosine":
            return cosine_rate(fitting.rate, step / fitting.steps)
        drops = step // (self._epoch * _EPOCHS_PER_DROP) if fitting.schedule == "stepped" else 0
        return fitting.rate * 0.1**drops

    def _filtered(self) -> Tensor:
        size = self._suite.fitting.median
        if size == 1:
            return self.pixels
        padded = pad(self.pixels, [size // 2] * 4, "replicate")
        return padded.unfold(1, size, 1).unfold(2, size, 1).flatten(3).median(3).values

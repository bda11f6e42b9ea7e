"""What attacks and defenses work with: the training side of the data, and the shared loops."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from pydantic_core import to_jsonable_python

from benchmark import fitting, training
from benchmark.compute import Compute
from benchmark.data.dataset import Dataset, Sample
from benchmark.data.frames import Frame, Frames
from benchmark.detectors.base import NO_GRADIENT, Detector, Differentiable, Trainable
from benchmark.detectors.weights import load_weights, save_weights
from benchmark.errors import UnsupportedError
from benchmark.fitting import Fit, Objective, PatchFitter
from benchmark.printing import threat_key
from benchmark.settings import Training
from benchmark.store import Store, write_atomically
from benchmark.suite import Suite

T = TypeVar("T", bound=Trainable)


class FrameEdit(Protocol):
    """Alters I0's images as a detector trains on them."""

    @property
    def key(self) -> object:
        """Everything that decides the edit, for the store."""

    def __call__(self, frame: Frame, rng: np.random.Generator) -> Frame: ...


@dataclass(frozen=True)
class Context:
    """Holds no test data. `training_data` gives I0 less its held-out part, then the rest.

    With `retrain`, nothing that is shipped may stand in for training.
    """

    suite: Suite
    i0: Dataset
    training_data: Callable[[], list[Dataset]]
    store: Store
    compute: Compute
    seed: int
    retrain: bool = False
    frames: Frames = field(default_factory=Frames)

    def fit_patch(self, detector: Detector, objective: Objective, run: int = 0) -> Fit:
        """A patch against `detector`, from the store if it is there. Each `run` is independent."""
        if not isinstance(detector, Differentiable):
            raise UnsupportedError(NO_GRADIENT)
        suite = self.suite
        key = {
            "version": fitting.VERSION,
            "detector": detector.fingerprint(),
            "objective": objective.name,
            "data": self.i0.fingerprint,
            "threat": threat_key(suite.threat),
            "fitting": suite.fitting,
            "image_size": suite.scoring.image_size,
            "seed": [self.seed, run],
            "compute": str(self.compute),
        }

        def make(folder: Path) -> None:
            fitter = PatchFitter(
                detector, objective, self.i0, suite, self.compute, self.frames, (self.seed, run)
            )
            fitter.run(folder).save(folder)

        return Fit.load(self.store.fetch("patches", key, make))

    def train(self, start: T, recipe: Training, edit: FrameEdit | None = None) -> T:
        """A trained copy of `start`, from the store if it is there. It carries its `recipe`."""
        own, *others = datasets = self.training_data()
        size = self.suite.scoring.image_size
        key: dict[str, Any] = {
            "version": training.VERSION,
            "start": start.fingerprint(),
            "training": recipe,
            "image_size": size,
            "data": {  # Two folders can have one name.
                name: "+".join(d.fingerprint for d in datasets if d.name == name)
                for name in (dataset.name for dataset in datasets)
            },
            "edit": edit.key if edit else None,
            "seed": self.seed,
            "compute": str(self.compute),
        }
        editable = set(own.samples)

        def load(sample: Sample, rng: np.random.Generator) -> Frame:
            if edit and sample in editable:
                return edit(self.frames.load(sample, size), rng)
            return self.frames.load(sample, min(size, max(sample.width, sample.height)))

        def make(folder: Path) -> None:
            samples = [*own.samples] * recipe.i0_repeats + [s for d in others for s in d.samples]
            model = copy.deepcopy(start)
            data = training.TrainingSet(samples, load)
            seconds = training.train(model, data, recipe, self.seed, self.compute, folder)
            save_weights(model, folder / "weights.safetensors")
            write_atomically(folder / "cost.json", json.dumps({"seconds": seconds}).encode())

        folder = self.store.fetch("models", key, make)
        trained = copy.deepcopy(start).eval()
        load_weights(trained, folder / "weights.safetensors")
        trained.recipe = to_jsonable_python(key) | json.loads((folder / "cost.json").read_bytes())
        return trained

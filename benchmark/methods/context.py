"""What attacks and defenses work with: the training side of the data, and the shared loops."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
from pydantic_core import to_jsonable_python
from torch import Tensor, tensor

from patchbench.benchmark.config.settings import Position, Training
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import digest, stream
from patchbench.benchmark.core.provenance import code_digest, home_of, model_key
from patchbench.benchmark.core.store import NotStoredError, Store, write_atomically
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.frames import Frame, Frames
from patchbench.benchmark.detectors.base import Detector, Learner
from patchbench.benchmark.detectors.seen import add_seen
from patchbench.benchmark.detectors.weights import load_weights, save_weights
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.optim import fitting, training
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import Detectors, Fit, History, PatchFitter
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.pixels import PixelPatch
from patchbench.benchmark.threat.patches import load_patch, patch_fingerprint, save_patch
from patchbench.benchmark.threat.printability import threat_key

T = TypeVar("T", bound=Learner)


class FrameEdit(Protocol):
    """Alters I0's images as a detector trains on them."""

    @property
    def key(self) -> object:
        """Everything that decides the edit, for the store."""

    def __call__(self, frame: Frame, rng: np.random.Generator) -> Frame: ...


@dataclass(frozen=True)
class Context:
    """All that `build` and `fit` may work with. It holds no test data.

    `i0` has the labelled images to fit on, and `frames.load_all(samples, size)` decodes them.
    `training_data()` gives I0 less its held-out part, then the suite's other sources. `store` keeps
    costly work, `compute` names the device, and `seed` should decide all that is random. With
    `retrain`, nothing shipped may stand in for training. `plugin` is a digest of a user's code.
    """

    suite: Suite
    i0: Dataset
    training_data: Callable[[], list[Dataset]]
    store: Store
    compute: Compute
    seed: int
    retrain: bool = False
    frames: Frames = field(default_factory=Frames)
    plugin: str = ""
    position: Position = "person"
    missing: dict[Path, Cost] = field(default_factory=dict)
    _attacked: dict[str, Attacked] = field(default_factory=dict)

    def fetch(
        self, kind: str, key: dict[str, Any], make: Callable[[Path], object], cost: Cost
    ) -> Path | None:
        """As `store.fetch`. In a dry run, work that is still to do joins `missing`, and gives None:
        the caller then goes on with a stand-in, so that the work after it is counted too."""
        try:
            return self.store.fetch(kind, key, make)
        except NotStoredError as error:
            self.missing.setdefault(error.folder, cost)
            return None

    def with_fitting(self, **changes: object) -> "Context":
        return replace(self, suite=self.suite.changed({"fitting": changes}))

    def fitting_key(self, detector: Detectors, objective: str, run: int = 0) -> dict[str, object]:
        """All that decides a patch which is fitted against `detector`."""
        suite = self.suite
        return {
            "code": code_digest(__name__),
            "detectors": list(map(model_key, fitting.as_list(detector))),
            "objective": objective,
            "data": self.i0.fingerprint,
            "threat": threat_key(suite.threat),
            "fitting": suite.fitting,
            "scoring": suite.scoring,
            "seed": [self.seed, run],
            "compute": str(self.compute),
        }

    def fit_patch(
        self,
        detector: Detectors,
        objective: Objective,
        run: int = 0,
        start: Tensor | None = None,
        size: int | None = None,
    ) -> Fit:
        """A patch against one detector or several, by the suite's settings. It is stored, and
        resumes. Each `run` is independent, and `start` is a patch to begin from. With a `size`
        (0 for far, 1 for middle, 2 for near), it is fitted on close-ups of such people."""
        key = self.fitting_key(detector, objective.name, run)
        key |= {"loss": [code_digest(home_of(objective.loss)), objective.by_rank], "size": size}
        if start is not None:
            key["start"] = patch_fingerprint([start])

        def make(folder: Path) -> None:
            seed, attacked = (self.seed, run), self.attacked(detector)
            patch = PixelPatch(self.suite.fitting, seed, start)
            fitter = PatchFitter(
                attacked, objective, self.suite, self.compute, self.frames, seed, patch, size
            )
            fitter.run(folder).save(folder)

        folder = self.fetch("patches", key, make, Cost.of_fitting(self.suite, size))
        return Fit.load(folder) if folder else _stand_in(key)

    def attacked(self, detectors: Detectors) -> list[Attacked]:
        """Those of the last fit are kept, or an attack of many short runs would spend its time
        here. Others go, since each holds gigabytes."""
        suite, kept = self.suite, self._attacked
        given = self.i0.fingerprint, threat_key(suite.threat), suite.scoring, str(self.compute)
        wanted = [(digest(model_key(each), given), each) for each in fitting.as_list(detectors)]
        for key in kept.keys() - dict(wanted).keys():
            del kept[key]
        for key, detector in wanted:
            if key not in kept:
                kept[key] = Attacked(detector, self.i0, suite, self.compute, self.frames)
        return [kept[key] for key, _ in wanted]

    def find_patch(
        self, detector: Detector, method: str, find: Callable[[Path], Tensor], cost: Cost
    ) -> Tensor:
        """The same, for an attack with a loop of its own. `find` gets a folder to resume from."""
        key = self.fitting_key(detector, method) | {"search": code_digest(home_of(find))}
        folder = self.fetch("patches", key, lambda at: save_patch(find(at), at / "patch.png"), cost)
        return load_patch(folder / "patch.png") if folder else _stand_in(key).patch

    def train(self, start: T, recipe: Training, edit: FrameEdit | None = None) -> T:
        """A trained copy of `start`, from the store if it is there. It carries its `recipe`."""
        own, *others = datasets = self.training_data()
        size = self.suite.scoring.image_size
        key: dict[str, Any] = {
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

        code = [model_key(start), code_digest(__name__, home_of(edit))]
        cost = Cost.of_training(self.suite, recipe)
        folder = self.fetch("models", key | {"code": code}, make, cost)
        trained = copy.deepcopy(start).eval()
        if folder is None:
            trained.identity = digest(key)
            return trained
        load_weights(trained, folder / "weights.safetensors")
        trained.recipe = to_jsonable_python(key) | json.loads((folder / "cost.json").read_bytes())
        add_seen(trained, datasets if recipe.i0_repeats else others)
        return trained


def _stand_in(key: object) -> Fit:
    snapshots = tensor(stream(key).random((fitting.SNAPSHOTS, 3, 2, 2), np.float32))
    return Fit(list(snapshots), History(objective=[], total=[], seconds=0))

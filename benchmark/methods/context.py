"""What attacks and defenses work with: the training side of the data, and the shared loops."""

import copy
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, cast

import numpy as np
from pydantic_core import to_jsonable_python
from torch import Tensor, nn, tensor

from patchbench.benchmark.config.settings import (
    POSITIONS,
    Fitting,
    Position,
    Stage,
    Threat,
    Training,
)
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.errors import UserError, as_user_error, unknown_name
from patchbench.benchmark.core.hashing import digest, stream
from patchbench.benchmark.core.provenance import code_digest, home_of, model_key
from patchbench.benchmark.core.store import NotStoredError, Store, write_atomically
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.frames import Frame, Frames, by_shape, draw_batch, stack
from patchbench.benchmark.detectors.base import Detector, Learner
from patchbench.benchmark.detectors.seen import add_seen
from patchbench.benchmark.detectors.weights import load_weights, save_weights
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.arguments import check_fit, explaining_keywords
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.optim import fitting, training
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import Detectors, Fit, History, PatchFitter
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.pixels import PatchModule, module_key
from patchbench.benchmark.optim.supervised import NetworkLoss, Supervised
from patchbench.benchmark.threat.batches import PatchedBatch, with_patches
from patchbench.benchmark.threat.patches import (
    BySize,
    Patch,
    accepted,
    load_patch,
    patch_fingerprint,
    save_patch,
)
from patchbench.benchmark.threat.printability import threat_key


class FrameEdit(Protocol):
    """Alters I0's images as a detector trains on them."""

    @property
    def key(self) -> object:
        """Everything that decides the edit, for the store."""

    def __call__(self, frame: Frame, rng: np.random.Generator) -> Frame: ...


def _no_detectors(spec: str) -> Detector:
    raise UserError(f"This context cannot load {spec}. Use one from `patchbench.context`.")


@dataclass(frozen=True)
class Context:
    """All that `build` and `fit` may work with. It holds no test data.

    `i0` has the labelled images to fit on, and `frames.load_all(samples, size)` decodes them.
    `training_data()` gives I0 less its held-out part, then the suite's other sources. `store` keeps
    costly work, `compute` names the device, and `seed` should decide all that is random. With
    `retrain`, nothing shipped may stand in for training. `plugin` is a digest of a user's code.
    `load_detector(spec)` gives any other detector, named as for `--detector`.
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
    load_detector: Callable[[str], Detector] = _no_detectors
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
        """A copy with other settings for `fit_patch`: any key of a suite's `[fitting]`, such as
        `steps`, `batch`, `rate` or `resolution`."""
        for name in changes.keys() - Fitting.model_fields.keys():
            raise unknown_name("setting", name, Fitting.model_fields)
        return replace(self, suite=self.suite.changed({"fitting": changes}))

    def with_threat(self, position: Position | None = None, **changes: object) -> "Context":
        """A copy that fits under another threat: any key of a suite's `[threat]`, or a `position`
        such as "torso" or "background". Scoring keeps the suite's, and that of your `Patches`."""
        for name in changes.keys() - Threat.model_fields.keys():
            raise unknown_name("setting", name, Threat.model_fields)
        if (position := position or self.position) not in POSITIONS:
            raise unknown_name("position", position, POSITIONS)
        return replace(self, suite=self.suite.changed({"threat": changes}), position=position)

    def fitting_key(self, detector: Detectors, objective: str, run: int = 0) -> dict[str, object]:
        """All that decides a patch which is fitted against `detector`."""
        suite = self.suite
        return {
            "code": code_digest(__name__),
            "detectors": list(map(model_key, fitting.as_list(detector))),
            "objective": objective,
            "data": self.i0.fingerprint,
            "threat": [threat_key(suite.threat), self.position],
            "fitting": suite.fitting,
            "scoring": suite.scoring,
            "seed": [self.seed, run],
            "compute": str(self.compute),
        }

    @explaining_keywords
    def fit_patch(
        self,
        detector: Detectors,
        objective: Objective,
        run: int = 0,
        start: Tensor | PatchModule | None = None,
        size: int | tuple[int, ...] | None = None,
    ) -> Fit:
        """Fit a patch that lowers `objective` on one detector, or on a list of them.

        The steps and the rate are the suite's: change them by `with_fitting`. The result is stored,
        and an interrupted fit resumes. Each `run` has random numbers of its own. `start` is a patch
        to begin from, 3 x H x W, whose shape and alpha are kept, or a `PatchModule`. With a `size`
        (0 for far, 1 for middle, 2 for near), it is fitted on close-ups of people of that size,
        and not on whole images. Several sizes take turns.
        """
        sizes = () if size is None else size if isinstance(size, tuple) else (size,)
        check_fit(detector, objective, run, start, sizes)
        key = self.fitting_key(detector, objective.name, run)
        code = code_digest(home_of(objective.loss), home_of(objective.disturb))
        key |= {"loss": [code, objective.by_rank, bool(objective.disturb)], "size": sizes}
        if isinstance(start, PatchModule):
            key["start"] = [code_digest(home_of(start)), module_key(start)]
        elif start is not None:
            key["start"] = patch_fingerprint([start])

        def make(folder: Path) -> None:
            given = self.suite, self.compute, self.frames, (self.seed, run)
            fitter = PatchFitter(
                self.attacked(detector), objective, *given, start, sizes, self.position
            )
            fitter.run(folder).save(folder)

        folder = self.fetch("patches", key, make, Cost.of_fitting(self.suite, sizes))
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

    def patched_batches(self, patches: Sequence[Patch], batch: int = 8) -> Iterator[PatchedBatch]:
        """Random batches of I0 without end, on the device, for a training loop of your own.

        Each image wears one of `patches`, placed and lit as the suite's threat says. The held-out
        part of I0 is left out. The same seed gives the same batches.
        """
        patches, side = _accepted(patches), self.suite.scoring.image_size
        groups, rng = by_shape(self.i0.parts()[0].samples, side), stream("batches", self.seed)
        while True:
            frames = self.frames.load_all(draw_batch(groups, batch, rng), side)
            clean, truths = stack(frames, self.compute.device), [f.truth for f in frames]
            yield with_patches(clean, truths, [patches], self.suite.threat, rng)

    def train_network[Network: nn.Module](
        self,
        network: Network,
        loss: NetworkLoss,
        patches: Sequence[Patch],
        steps: int = 500,
        batch: int = 8,
        rate: float = 3e-3,
        size: int = 256,
    ) -> Network:
        """A trained and frozen copy of any `nn.Module`. It is stored, and resumes.

        Each step lowers `loss(network, batch)` by AdamW, where `batch` is a `PatchedBatch` of I0
        less its held-out part. Its images are `size` x `size`, zoomed, mirrored and recoloured at
        random, and each wears one of `patches`. On a cut budget, as in `check` or with
        `--train-steps`, it takes no more steps than the suite's own defenses do.
        """
        with as_user_error("train_network"):
            recipe = self.network_recipe(steps, batch, rate, size)
        start = Supervised(network, loss, _accepted(patches), self.suite.threat)
        on_i0 = replace(self, training_data=lambda: [self.i0.parts()[0]])
        trained = on_i0.train(start, recipe).network
        return cast(Network, trained.requires_grad_(False).to(self.compute.device))

    def network_recipe(self, steps: int, batch: int, rate: float, size: int) -> Training:
        """A recipe for `train`. On a cut budget, it has no more steps than the suite's defenses."""
        if self.suite.reduced:
            steps = min(steps, self.suite.defense_training.steps)
        return Training(stages=(Stage(size=size, steps=steps),), batch=batch, rate=rate)

    def train[T: Learner](self, start: T, recipe: Training, edit: FrameEdit | None = None) -> T:
        """A copy of a `Trainable` detector, trained further on `training_data()` by a recipe such
        as `suite.defense_training`. It is stored, and resumes. `edit(frame, rng)` alters I0's
        images, and its `key` says how. For any other network, see `train_network`."""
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
            data = training.TrainingSet(samples, load, forkable=edit is None)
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


def _accepted(patches: Sequence[Patch]) -> list[Patch]:
    if isinstance(patches, Tensor | BySize) or not patches:
        raise UserError("`patches` must be a list of patches, such as patchbench.known_patches().")
    return [accepted(patch, "`patches`") for patch in patches]


def _stand_in(key: object) -> Fit:
    snapshots = tensor(stream(key).random((fitting.SNAPSHOTS, 3, 2, 2), np.float32))
    return Fit(list(snapshots), History(objective=[], total=[], seconds=0))

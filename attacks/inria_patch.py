"""Inria-Patch (Ji et al., 2021): patches fitted against each model of adversarial training.

M0 is the undefended detector. Each later model is its predecessor, trained further on that
predecessor's P0 patches. Nothing is ever trained on P1.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel
from torch import Tensor

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import Fitting, PatchSet, Threat, Training
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.frames import Frame
from patchbench.benchmark.detectors.base import Detector, Trainable, trainable, why_untrainable
from patchbench.benchmark.detectors.weights import load_yolov2
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Setup, Victim
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.patches import load_patch, patch_fingerprint, save_patch
from patchbench.benchmark.threat.placement import draw_footprint
from patchbench.benchmark.threat.printability import threat_key

FOLDER = "inria-patch"
_SHARE = 0.7

SetName = Literal["P0", "P1"]


class Run(BaseModel):
    """One fit against model M`model`. `files` are its snapshots, in order."""

    model: int
    number: int
    set: SetName
    seconds: float
    files: list[str]


class Manifest(BaseModel):
    format: Literal[1] = 1
    detector_fingerprint: str
    data_fingerprint: str
    seed: int
    threat: Threat
    fitting: Fitting
    patch_set: PatchSet
    defense_training: Training
    runs: list[Run]


class PastePatches:
    """Gives a share of the training images one of the patches, on every person, with boxes."""

    def __init__(self, patches: Sequence[Tensor], threat: Threat, share: float) -> None:
        self._share = share
        self._patches, self._threat, self._paster = patches, threat, Paster(threat)
        self.key = {
            "patches": patch_fingerprint(patches),
            "threat": threat_key(threat),
            "share": share,
        }

    def __call__(self, frame: Frame, rng: np.random.Generator) -> Frame:
        if rng.random() >= self._share:
            return frame
        patch = self._patches[int(rng.integers(len(self._patches)))]
        return self._paster.patched(frame, patch, draw_footprint(frame, self._threat, rng))


class InriaPatch:
    """The models and patches that descend from one detector.

    The shipped ones serve if they descend from it and were built as the suite asks.
    """

    def __init__(self, base: Detector, context: Context) -> None:
        self.base, self._context, self._suite = trainable(base), context, context.suite
        self.rounds = context.suite.patch_set.rounds
        self._models: dict[int, Trainable] = {0: self.base}

    @cached_property
    def shipped(self) -> Manifest | None:
        if self._context.retrain:
            return None
        manifest, suite = read_manifest(SHIPPED / FOLDER), self._suite
        ours = (
            self.base.fingerprint(),
            suite.threat.target,
            suite.defense_training,
            suite.patch_set.runs,
            suite.patch_set.steps,
        )
        theirs = (
            manifest.detector_fingerprint,
            manifest.threat.target,
            manifest.defense_training,
            manifest.patch_set.runs,
            manifest.patch_set.steps,
        )
        return manifest if ours == theirs else None

    def model(self, index: int) -> Trainable:
        if index not in self._models:
            if self.ships(index):
                self._models[index] = load_yolov2(SHIPPED / f"m{index}.safetensors")
            else:
                edit = PastePatches(self.patches("P0", [index - 1]), self._suite.threat, _SHARE)
                recipe = self._suite.defense_training
                self._models[index] = self._context.train(self.model(index - 1), recipe, edit)
        return self._models[index]

    def patches(self, name: SetName, models: Sequence[int] | None = None) -> list[Tensor]:
        """The set's patches against some models, by default all of them."""
        return [patch for place in self.places(name, models) for patch in self.run(*place)[1]]

    def places(self, name: SetName, models: Sequence[int] | None = None) -> list[tuple[int, int]]:
        """The model and the number of each of the set's runs."""
        last = self._suite.patch_set.runs - 1
        numbers = [last] if name == "P1" else range(last)
        indices = range(self.rounds + 1) if models is None else models
        return [(model, number) for model in indices for number in numbers]

    def ships(self, model: int) -> bool:
        return self.shipped is not None and model <= self.shipped.patch_set.rounds

    def run(self, model: int, number: int) -> tuple[Run, list[Tensor]]:
        runs = self._suite.patch_set.runs
        if self.shipped and self.ships(model):
            run = self.shipped.runs[model * runs + number]
            return run, [load_patch(SHIPPED / FOLDER / file) for file in run.files]
        # Attacks use run 0, so no defense trains on the run that it is then attacked with.
        fit = self._fitting_context.fit_patch(
            self.model(model), OBJECTIVES["obj"], 1 + model * runs + number
        )
        files = [f"m{model}-run{number}-snapshot{index}.png" for index in range(len(fit.snapshots))]
        name: SetName = "P1" if number == runs - 1 else "P0"
        return Run(
            model=model, number=number, set=name, seconds=fit.history.seconds, files=files
        ), fit.snapshots

    def save(self, folder: Path) -> Manifest:
        """Write every patch, and the manifest that says where each came from."""
        suite, runs = self._suite, []
        for model in range(self.rounds + 1):
            for number in range(suite.patch_set.runs):
                run, snapshots = self.run(model, number)
                runs.append(run)
                for file, snapshot in zip(run.files, snapshots, strict=True):
                    save_patch(snapshot, folder / file)
        if self.shipped:
            manifest = self.shipped.model_copy(update={"patch_set": suite.patch_set, "runs": runs})
        else:
            manifest = Manifest(
                detector_fingerprint=self.base.fingerprint(),
                data_fingerprint=self._fitting_context.i0.fingerprint,
                seed=self._context.seed,
                threat=suite.threat,
                fitting=self._fitting_context.suite.fitting,
                patch_set=suite.patch_set,
                defense_training=suite.defense_training,
                runs=runs,
            )
        write_atomically(folder / "manifest.json", manifest.model_dump_json(indent=1).encode())
        return manifest

    @cached_property
    def _fitting_context(self) -> Context:
        """Models train on these patches, so the held-out images stay out of them too."""
        brief = self._context.with_fitting(steps=self._suite.patch_set_steps)
        return replace(brief, i0=self._context.training_data()[0])


class InriaPatchSteps:
    """The work behind an `InriaPatch`. What is shipped takes no step."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self.planned = InriaPatch(setup.stand_in, setup.context)
        self.model = cache(self._model)

    def patches(self, name: SetName, models: Sequence[int] | None = None) -> list[Step]:
        return [
            Step(
                f"Fit Inria-Patch run {number} against M{model}",
                partial(self._fit, model, number),
                self.model(model),
            )
            for model, number in self.planned.places(name, models)
            if not self.planned.ships(model)
        ]

    def _model(self, index: int) -> tuple[Step, ...]:
        if index == 0 or self.planned.ships(index):
            return self._setup.needs
        needs = tuple(self.patches("P0", [index - 1]))
        return (Step(f"Train M{index}", lambda: self._real().model(index), needs),)

    def _fit(self, model: int, number: int) -> None:
        self._real().run(model, number)

    def _real(self) -> InriaPatch:
        return InriaPatch(self._setup.detector(), self._setup.context)


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / "manifest.json").read_bytes())


class P0(Attack):
    """Each image wears one patch of the set, drawn at random."""

    name: SetName = "P0"

    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)

    def needs(self, setup: Setup) -> Sequence[Step]:
        return InriaPatchSteps(setup).patches(self.name)

    def fit(self, victim: Victim, context: Context) -> Patches:
        return Patches(InriaPatch(victim.undefended, context).patches(self.name))


class P1(P0):
    name = "P1"

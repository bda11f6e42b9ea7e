"""Suites: versioned TOML files that fix the detector, data, threat model and budgets."""

import os
import tomllib
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import Field, PositiveInt, ValidationInfo, field_validator, model_validator

from patchbench.benchmark import HOME
from patchbench.benchmark.config.catalogue import DETECTORS, SUITES
from patchbench.benchmark.config.settings import (
    PROTOCOLS,
    THREATS,
    BodyName,
    ClassName,
    Fitting,
    PatchSet,
    ProtocolNumber,
    Scoring,
    Settings,
    Threat,
    Training,
)
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError, as_user_error, unknown_name
from patchbench.benchmark.core.limits import SETTINGS_BYTES, read_text

_PROTOCOL_1_ONLY = ("threat", "noise"), ("scoring", "score_floor")


class Data(Settings):
    """Each source is a dataset's name, such as `inria:train`, or a path.

    `training` joins I0 whenever a detector is trained. `all_classes` is a test set for mAP.
    `limit` cuts each source short.
    With `held_out`, a part of I0 stands in for I1, so that settings can be chosen fairly.
    With `labels = "detector"`, a source that has no labels gets the detector's own clean output.
    With `fixed_camera`, frames may look alike, so only equal files are the same photograph.
    """

    i0: str
    i1: str
    training: tuple[str, ...] = ()
    all_classes: str | None = None
    limit: PositiveInt | None = None
    held_out: bool = False
    fixed_camera: bool = False
    labels: Literal["files", "detector"] = "files"
    rename: dict[ClassName, ClassName] = Field(default_factory=dict)


class BaseTraining(Training):
    """How `train` makes the undefended detector."""

    body: BodyName = "compact"


class Suite(Settings):
    """With no `detector`, one is trained by `base_training`, from `backbone` if that names one.

    `reduced` marks a cut budget. A record that names no `protocol` was made under the first.
    """

    format: Literal[1] = 1
    name: str
    version: PositiveInt = 1
    protocol: ProtocolNumber = 1
    detector: str | None = None
    backbone: str | None = None
    reduced: bool = False
    data: Data
    threat: Threat = Threat()
    scoring: Scoring = Field(default=Scoring(), validate_default=True)
    fitting: Fitting = Fitting()
    patch_set: PatchSet = PatchSet()
    base_training: BaseTraining
    defense_training: Training

    @field_validator("scoring")
    @classmethod
    def _aimed_at_the_target(cls, scoring: Scoring, info: ValidationInfo) -> Scoring:
        return scoring.model_copy(update={"target": info.data.get("threat", Threat()).target})

    @model_validator(mode="after")
    def _keeps_to_its_protocol(self) -> Self:
        for section, key in _PROTOCOL_1_ONLY:
            if self.protocol == 2 and getattr(getattr(self, section), key):
                raise ValueError(f"protocol 2 has no {section}.{key}. Remove it, or use protocol 1")
        return self

    @property
    def patch_set_steps(self) -> int:
        return min(self.patch_set.steps, self.fitting.steps)

    @property
    def rules(self) -> dict[str, Any]:
        """What decides a figure besides the detector, the data and the threat model."""
        sections = "scoring", "fitting", "patch_set", "defense_training"
        numbers = {"version": self.version} | ({"protocol": 2} if self.protocol == 2 else {})
        return numbers | {section: getattr(self, section).identity() for section in sections}

    def under(self, protocol: int) -> "Suite":
        """With that protocol's values in place of its own, unless it follows that one already."""
        if protocol == self.protocol:
            return self
        return self.changed({"protocol": protocol, **PROTOCOLS.get(protocol, {})})

    def changed(self, changes: dict[str, Any]) -> "Suite":
        return Suite.model_validate(_merged(self.model_dump(), changes))

    def overridden(self, choices: "Overrides") -> "Suite":
        detector = choices.detector or (None if choices.retrain else self.detector)
        steps = choices.steps or self.fitting.steps
        changes: dict[str, Any] = {
            "detector": detector and str(DETECTORS.parse(detector, bool(choices.detector))),
            "reduced": bool(
                self.reduced or choices.limit or choices.train_steps or steps < self.fitting.steps
            ),
            "data": {
                "limit": choices.limit or self.data.limit,
                "held_out": choices.held_out or self.data.held_out,
            },
            "threat": THREATS[choices.threat] | ({"scale": choices.scale} if choices.scale else {}),
            "fitting": {"steps": steps},
            "patch_set": {} if choices.rounds is None else {"rounds": choices.rounds},
        }
        if choices.train_steps:
            for name in ("base_training", "defense_training"):
                last_size = getattr(self, name).stages[-1].size
                changes[name] = {"stages": [{"size": last_size, "steps": choices.train_steps}]}
        return self.under(choices.protocol or self.protocol).changed(changes)


class Overrides(NamedTuple):
    """What the command line may change in a suite."""

    detector: str | None = None
    retrain: bool = False
    threat: str = "digital"
    scale: float | None = None
    steps: int | None = None
    train_steps: int | None = None
    rounds: int | None = None
    limit: int | None = None
    held_out: bool = False
    protocol: int | None = None


def load_suite(name: str) -> Suite:
    """A built-in suite by name, or a user's TOML file."""
    if not name.lower().endswith(".toml"):
        return _read_suite(_built_in(name))
    suite = _read_suite(Path(name))
    # Its results will bear the built-in suite's name, and must not rank there on a smaller budget.
    namesake = suite.name.lower()
    if namesake in SUITES and (suite.data.limit or _spends_less(suite, load_suite(namesake))):
        return suite.changed({"reduced": True})
    return suite


def _spends_less(suite: Suite, full: Suite) -> bool:
    def budgets(of: Suite) -> list[float]:
        fitting, training = of.fitting, (of.base_training, of.defense_training)
        return [
            *(fitting.steps, fitting.batch, fitting.resolution, fitting.rate),
            *of.patch_set.model_dump().values(),
            *(amount for recipe in training for amount in (recipe.steps, recipe.batch)),
        ]

    return any(ours < theirs for ours, theirs in zip(budgets(suite), budgets(full), strict=True))


def _read_suite(path: Path) -> Suite:
    with as_user_error(path):
        fields = {"name": path.stem, **_read_toml(path)}
        _anchor_paths(fields, path.parent)
        parent = fields.pop("extends", None)
        if any(isinstance(fields.get(s), dict) and fields[s].get(k) for s, k in _PROTOCOL_1_ONLY):
            fields.setdefault("protocol", 1)  # It was written for that one.
        if parent is None:
            preset = PROTOCOLS[1 if fields.setdefault("protocol", 2) == 1 else 2]
            return Suite.model_validate(_merged(preset, fields))
        if str(parent) not in SUITES:
            raise UserError(f"{path}: extends: {unknown_name('suite', str(parent), SUITES)}")
        base = load_suite(parent)
        protocol = fields.get("protocol", base.protocol)
        return base.under(1 if protocol == 1 else 2).changed(fields)


def _read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(text := read_text(path, SETTINGS_BYTES))
    except tomllib.TOMLDecodeError as error:
        if "\\" in text:
            raise ValueError(f"{error}. Write paths with /, or in 'single quotes'.") from error
        raise


def _built_in(name: str) -> Path:
    if name not in SUITES:
        raise unknown_name("suite", name, SUITES)
    return HOME / "suites" / f"{name}.toml"


def _anchor_paths(fields: dict[str, Any], folder: Path) -> None:
    """A path in a suite file is relative to that file, wherever the command is run."""

    def anchored(value: object) -> object:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        if not isinstance(value, str):
            return value
        if any(character in value for character in "\t\n\r\b\f"):
            raise ValueError(f"{value!r} has an escape in it. Write paths with /.")
        path = folder / Path(value.replace("\\", "/")).expanduser()
        # What follows a colon picks a part of a file: `data.yaml:val`, or `mine.py:Net`.
        exists = os.path.exists(path) or os.path.isfile(str(path).rpartition(":")[0])
        return os.path.abspath(path) if exists else value

    for key in ("detector", "backbone"):
        if isinstance(fields.get(key), str):
            spec = Spec.parse(fields[key])
            name = str(anchored(spec.name)) if spec.plugin else spec.name
            fields[key] = str(Spec(name, tuple((k, str(anchored(v))) for k, v in spec.options)))
    for section, key in (
        ("data", "i0"),
        ("data", "i1"),
        ("data", "training"),
        ("data", "all_classes"),
        ("threat", "palette"),
    ):
        table = fields.get(section)
        if isinstance(table, dict) and key in table:
            table[key] = anchored(table[key])


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        nested = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else value
    return merged

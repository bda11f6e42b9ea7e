"""Suites: versioned TOML files that fix the detector, data, threat model and budgets."""

import tomllib
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from benchmark.catalogue import DETECTORS, SUITES
from benchmark.errors import UserError, blaming, unknown_name
from benchmark.settings import BodyName, Fitting, Scoring, Settings, Threat, Training


class Data(Settings):
    """Each source is a dataset's name, such as `inria:train`, or a path.

    `training` joins I0 whenever a detector is trained. `limit` cuts each source short.
    With `held_out`, a part of I0 stands in for I1, so that settings can be chosen fairly.
    """

    i0: str
    i1: str
    training: tuple[str, ...] = ()
    limit: PositiveInt | None = None
    held_out: bool = False


class BaseTraining(Training):
    """How `train` makes the undefended detector."""

    body: BodyName = "compact"


class Suite(Settings):
    format: Literal[1] = 1
    name: str
    version: PositiveInt = 1
    detector: str
    data: Data
    threat: Threat = Threat()
    scoring: Scoring = Scoring()
    fitting: Fitting = Fitting()
    base_training: BaseTraining
    defense_training: Training

    def changed(self, changes: dict[str, Any]) -> "Suite":
        return Suite.model_validate(_merged(self.model_dump(), changes))

    def overridden(
        self, detector: str | None, steps: int | None, limit: int | None, held_out: bool
    ) -> "Suite":
        """With the command line's choices, where it made any."""
        return self.changed(
            {
                "detector": str(DETECTORS.parse(detector or self.detector)),
                "fitting": {"steps": steps or self.fitting.steps},
                "data": {
                    "limit": limit or self.data.limit,
                    "held_out": held_out or self.data.held_out,
                },
            }
        )


def load_suite(name: str) -> Suite:
    """A built-in suite by name, or a user's TOML file."""
    path = Path(name) if name.lower().endswith(".toml") else _built_in(name)
    with blaming(path):
        fields = {"name": path.stem, **tomllib.loads(path.read_text("utf-8-sig"))}
        _anchor_paths(fields, path.parent)
        parent = fields.pop("extends", None)
        if parent is None:
            return Suite.model_validate(fields)
        if str(parent) not in SUITES:
            raise UserError(f"{path}: extends: {unknown_name('suite', str(parent), SUITES)}")
        return load_suite(parent).changed(fields)


def _built_in(name: str) -> Path:
    if name not in SUITES:
        raise unknown_name("suite", name, SUITES)
    return Path(__file__).parent / "suites" / f"{name}.toml"


def _anchor_paths(fields: dict[str, Any], folder: Path) -> None:
    """A path in a suite file is relative to that file, wherever the command is run."""

    def anchored(value: object) -> object:
        if isinstance(value, list):
            return [anchored(item) for item in value]
        if isinstance(value, str) and (folder / value).exists():
            return str((folder / value).resolve())
        return value

    for section, key in (
        ("data", "i0"),
        ("data", "i1"),
        ("data", "training"),
        ("fitting", "palette"),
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

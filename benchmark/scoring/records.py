"""Result records: one JSON file for each cell and split."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from patchbench.benchmark.config.settings import Position
from patchbench.benchmark.core.errors import UnsupportedError, UserError, as_user_error, explain
from patchbench.benchmark.core.limits import LABEL_BYTES, read_text
from patchbench.benchmark.core.store import write_atomically

SUFFIX = ".record.json"
FPPI_LEVELS = [10 ** (step / 10) for step in range(-20, 11)]  # False positives an image.

SplitName = Literal["I0", "I1"]
SPLITS: tuple[SplitName, ...] = ("I0", "I1")


class DataUsed(BaseModel):
    name: str
    fingerprint: str
    images: int
    drawn: bool
    model_labelled: bool


class Protocol(BaseModel):
    """What results must have in common to share a ranking. `id` is a digest of it.

    `settings` is the resolved suite, as plain data, so that old records outlive its schema.
    """

    id: str
    suite: str
    detector: str
    detector_fingerprint: str
    data: dict[SplitName, DataUsed]
    settings: dict[str, Any]

    @property
    def number(self) -> int:
        return int(self.settings.get("protocol", 1))


class Failure(NamedTuple):
    status: Literal["failed", "unsupported"]
    reason: str

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        return cls(
            "unsupported" if isinstance(error, UnsupportedError) else "failed", explain(error)
        )


class Outcome(BaseModel):
    """What every cell reports, whether or not it ran. AP is in percent."""

    model_config = ConfigDict(allow_inf_nan=False)

    defense: str
    attack: str
    split: SplitName
    status: Literal["ok", "failed", "unsupported"]
    reason: str | None = None
    clean_ap: float | None = None
    ap: float | None = None
    flags: list[str] = []


class Record(Outcome):
    """docs/results.md explains each field. A new one needs a default, for records that lack it."""

    format: Literal[1] = 1
    status: Literal["ok"] = "ok"
    clean_recall: float | None
    recall: float | None
    clean_false_positives: int
    false_positives: int
    patch_ap: float | None
    seed: int
    defense_fingerprint: str
    patch_fingerprint: str | None
    protocol: Protocol
    seconds: dict[str, float]
    compute: str
    versions: dict[str, str]
    attack_version: int
    siting: Position  # Format 1's name for it.
    surrogate_gradient: bool
    rescored: bool
    hidden: float | None
    decoy_rate: float | None
    latency_ms: float
    ap_draws: list[float]
    clean_resampled: list[float]
    resampled: list[float]
    person_scores: list[float] = []
    build_seed: int | None = None
    images: int | None = None
    threshold: float | None = None
    clean_recall_at_fppi: float | None = None
    recall_at_fppi: float | None = None
    false_positives_at_fppi: int | None = None
    recall_far: float | None = None
    recall_middle: float | None = None
    recall_near: float | None = None
    person_found: list[bool] = []
    clean_person_found: list[bool] = []
    person_sizes: list[int] = []
    person_images: list[int] = []
    precision: list[float] = []
    clean_precision: list[float] = []
    miss_rate: list[float] = []
    clean_miss_rate: list[float] = []
    description: str = ""
    appear_rate: float | None = None
    ap_by_patch: dict[str, float] = {}
    slowdown: float | None = None
    file: Path | None = Field(default=None, exclude=True)  # Where it was read from.

    @property
    def reduced(self) -> bool:
        """Whether it ran on a cut budget."""
        return bool(self.protocol.settings["reduced"])

    @property
    def built_with(self) -> int:
        """The seed of the detector and the defense. Records from 0.1.0 have one seed for all."""
        return self.seed if self.build_seed is None else self.build_seed

    def save(self, path: Path) -> None:
        write_atomically(path, self.encoded())

    def encoded(self) -> bytes:
        """A line for each field, so that the resamples do not bury the rest."""
        fields = self.model_dump(mode="json").items()
        lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(value)}" for name, value in fields)
        return f"{{\n{lines}\n}}\n".encode()


def read_record(path: Path) -> Record:
    with as_user_error(f"{path} is not a result record that this version can read"):
        record = Record.model_validate_json(read_text(path, LABEL_BYTES))
    record.file = path
    return record


def record_files(place: Path) -> list[Path]:
    return [place] if place.is_file() else sorted(place.rglob(f"[!.]*{SUFFIX}"))


def read_records(places: Iterable[Path]) -> list[Record]:
    """The record files named, and all those under the folders named."""
    records: list[Record] = []
    for place in places:
        paths = record_files(place)
        if not paths:
            raise UserError(
                f"No results in {place}. Make some with `patchbench run --out {place}`."
            )
        records += map(read_record, paths)
    return records

"""Result records: one JSON file for each cell and split."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from benchmark.errors import UserError, blaming

SUFFIX = ".record.json"

SplitName = Literal["I0", "I1"]
SPLITS: tuple[SplitName, ...] = ("I0", "I1")


class DataUsed(BaseModel):
    name: str
    fingerprint: str
    images: int
    drawn: bool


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


def read_record(path: Path) -> Record:
    with blaming(f"{path} is not a result record that this version can read"):
        return Record.model_validate_json(path.read_text("utf-8-sig"))


def read_records(places: Iterable[Path]) -> list[Record]:
    """The record files named, and all those under the folders named."""
    records: list[Record] = []
    for place in places:
        paths = [place] if place.is_file() else sorted(place.rglob(f"[!.]*{SUFFIX}"))
        if not paths:
            raise UserError(
                f"No results in {place}. Make some with `patchbench run --out {place}`."
            )
        records += map(read_record, paths)
    return records

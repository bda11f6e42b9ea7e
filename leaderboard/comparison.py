"""What a record's neighbours say about it: which attack is strongest, and which fell short."""

import glob
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from patchbench.benchmark.scoring.flags import MARGIN, MEANINGS
from patchbench.benchmark.scoring.records import Record, read_record, record_files

PUBLISHED = Path(__file__).with_name("results")

_FITTED = "whitebox", "adaptive"
_WEAKER = {
    "transfer": "a patch that was fitted without the defense",
    "noise": "random colours",
    "search": "a search that uses no gradient",
}
FLAGS = MEANINGS | {
    f"weaker-than-{name}": f"A white-box attack left a higher AP than {rival} did."
    for name, rival in _WEAKER.items()
}


def by_defense(records: Iterable[Record]) -> dict[tuple[str, ...], list[Record]]:
    """Records of one build of one defense, on one split under one protocol."""
    groups = defaultdict(list)
    for record in records:
        groups[subject(record)].append(record)
    return groups


def subject(record: Record) -> tuple[str, ...]:
    """A defense is known by its fingerprint, however its name was spelt."""
    return record.protocol.id, record.split, record.defense_fingerprint


def flags_among(record: Record, rivals: Sequence[Record]) -> list[str]:
    """The record's flags, and those that the other attacks on its defense raise."""
    beaten_by = {
        f"weaker-than-{rival.attack}"
        for rival in rivals
        if record.attack in _FITTED and rival.attack in _WEAKER and ap(rival) < ap(record) - MARGIN
    }
    return [*record.flags, *sorted(beaten_by - {*record.flags})]


def lowest(records: Iterable[Record]) -> Record | None:
    """Only patches on every target count: any other siting is another threat model."""
    counted = (record for record in records if record.siting == "person")
    return min(counted, key=lambda record: (ap(record), record.attack, record.seed), default=None)


def ap(record: Record) -> float:
    return record.ap or 0.0


def interval(resampled: Sequence[float] | np.ndarray) -> tuple[float, float]:
    low, high = np.percentile(resampled, [2.5, 97.5]).tolist()
    return low, high


def published(pattern: str = "*") -> list[Record]:
    """The records of the published boards whose folders match."""
    folders = filter(Path.is_dir, sorted(PUBLISHED.glob(pattern)))
    return [read_record(file) for folder in folders for file in record_files(folder)]


def published_protocols(suite: str) -> set[int]:
    """The numbers of those that a suite has a published board under."""
    return {record.protocol.number for record in published(f"{glob.escape(suite)}-*")}


def published_beside(records: Iterable[Record]) -> list[Record]:
    """The published records that share a protocol with any of these."""
    ids = {record.protocol.id for record in records}
    found = (record for short in sorted(ids) for record in published(f"*-{glob.escape(short[:8])}"))
    return [record for record in found if record.protocol.id in ids]

"""The grid of defenses against attacks. A finished cell is served without importing torch."""

import os
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from benchmark.data.sources import source_stamp
from benchmark.errors import UnsupportedError, UserError
from benchmark.hashing import digest, file_digest
from benchmark.job import Job
from benchmark.progress import notice
from benchmark.records import SPLITS, SUFFIX, Outcome, Protocol, read_record
from benchmark.registry import Spec
from benchmark.store import KEY_FILE, write_atomically

if TYPE_CHECKING:
    from benchmark.cells import CellRunner


@dataclass(frozen=True)
class CellResult:
    """One outcome per split. `folder` holds the records and pictures of a cell that ran."""

    outcomes: list[Outcome]
    cached: bool = False
    folder: Path | None = None

    @property
    def problem(self) -> str | None:
        first = self.outcomes[0]
        return first.reason and f"{first.defense} against {first.attack}: {first.reason}"

    def rows(self) -> list[dict[str, object]]:
        where = {"cached": self.cached, "folder": self.folder and str(self.folder)}
        return [outcome.model_dump(mode="json") | where for outcome in self.outcomes]


def run_grid(job: Job, defenses: list[Spec], attacks: list[Spec], out: Path) -> list[CellResult]:
    """Run every pair, and copy its files under `out`. A cell that fails does not stop the rest."""
    shared = _shared_key(job)
    keys = {
        (defense, attack): shared | {"defense": _spec_key(defense), "attack": _spec_key(attack)}
        for defense in defenses
        for attack in attacks
    }
    pending = [cell for cell, key in keys.items() if not job.store.path("cells", key).is_dir()]
    out.mkdir(parents=True, exist_ok=True)
    runner = _prepare(job, pending) if pending else None
    results = []
    for cell, key in keys.items():
        try:
            folder = job.store.path("cells", key)
            if runner and cell in pending:
                notice(f"[{pending.index(cell) + 1}/{len(pending)}] {cell[0]} against {cell[1]}")
                folder = job.store.fetch("cells", key, partial(runner.run, *cell))
            results.append(_publish(folder, out, cached=cell not in pending))
        except Exception as error:
            results.append(_failure(*cell, error))
    return results


def board_folder(out: Path, protocol: Protocol) -> Path:
    return out / f"{_slug(protocol.suite)}-{protocol.id[:8]}"


def _prepare(job: Job, cells: list[tuple[Spec, Spec]]) -> "CellRunner":
    # Data is checked first: a missing dataset should not wait for torch to load.
    for dataset in (job.splits.i0, job.splits.i1):
        dataset.require(job.suite.threat.target)
    from benchmark.cells import CellRunner

    return CellRunner(job, cells)


def _shared_key(job: Job) -> dict[str, object]:
    data, palette = job.suite.data, job.suite.threat.palette
    return {
        "code": job.code,
        "suite": job.suite,
        "data": [
            source_stamp(source, job.data_root) for source in (data.i0, data.i1, *data.training)
        ],
        "palette": palette and _content(palette),
        "detector": job.suite.detector and _spec_key(Spec.parse(job.suite.detector)),
        "device": job.device,
        "seed": job.seed,
        "retrain": job.retrain,
    }


def _spec_key(spec: Spec) -> list[str | None]:
    return [str(spec), *(_content(value) for _, value in spec.options)]


def _content(option: str) -> str | None:
    """An option may name a file, and then the file's content counts."""
    return file_digest(Path(option)) if os.path.isfile(option) else None


def _publish(artifact: Path, out: Path, cached: bool) -> CellResult:
    records = [read_record(artifact / f"{split}{SUFFIX}") for split in SPLITS]
    first = records[0]
    # Runs that differ in any way get folders of their own, so that none overwrites another.
    identity = digest(
        first.defense, first.attack, first.seed, first.defense_fingerprint, first.patch_fingerprint
    )
    name = f"{_slug(first.defense)}-{_slug(first.attack)}-{identity[:8]}"
    folder = board_folder(out, first.protocol) / name
    for file in sorted(artifact.iterdir()):
        target, content = folder / file.name, file.read_bytes()
        if file.name != KEY_FILE and not (target.exists() and target.read_bytes() == content):
            write_atomically(target, content)
    return CellResult([*records], cached, folder)


def _failure(defense: Spec, attack: Spec, error: Exception) -> CellResult:
    reason = str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
    status: Literal["unsupported", "failed"] = (
        "unsupported" if isinstance(error, UnsupportedError) else "failed"
    )
    return CellResult(
        [
            Outcome(
                defense=str(defense), attack=str(attack), split=split, status=status, reason=reason
            )
            for split in SPLITS
        ]
    )


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40]

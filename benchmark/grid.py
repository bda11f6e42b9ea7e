"""The grid of defenses against attacks. A finished cell is served without importing torch."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark.errors import require
from benchmark.hashing import digest
from benchmark.job import Cell, Job
from benchmark.progress import notice
from benchmark.records import SPLITS, SUFFIX, Failure, Outcome, Protocol, Record, read_record
from benchmark.specs import Spec
from benchmark.store import contents, write_atomically


@dataclass(frozen=True)
class CellResult:
    """One outcome per split. `folder` holds the records and pictures of a cell that ran."""

    outcomes: Sequence[Outcome]
    cached: bool = False
    folder: Path | None = None

    @property
    def records(self) -> list[Record]:
        return [outcome for outcome in self.outcomes if isinstance(outcome, Record)]

    @property
    def problem(self) -> str | None:
        first = self.outcomes[0]
        return first.reason and f"{first.defense} against {first.attack}: {first.reason}"


def every_pair(defenses: Sequence[Spec], attacks: Sequence[Spec]) -> list[Cell]:
    return [Cell(defense, attack) for defense in defenses for attack in attacks]


def run_grid(job: Job, cells: Sequence[Cell], out: Path) -> list[CellResult]:
    """Copy each cell's files under `out` as it ends. A cell that fails does not stop the rest."""
    job = job.pinned(cells)
    keys = {cell: job.key(cell) for cell in cells}
    pending = {cell: key for cell, key in keys.items() if not job.store.holds("cells", key)}
    out.mkdir(parents=True, exist_ok=True)

    def finish(cell: Cell, failure: Failure | None) -> CellResult:
        if failure is None:
            return _publish(job.store.path("cells", keys[cell]), out, cached=cell not in pending)
        named = {"defense": str(cell.defense), "attack": str(cell.attack), **failure._asdict()}
        return CellResult([Outcome(split=split, **named) for split in SPLITS])

    results = {cell: finish(cell, None) for cell in keys if cell not in pending}
    if pending:
        results |= {cell: finish(cell, failure) for cell, failure in _compute(job, pending)}
    return [results[cell] for cell in keys]


def board_folder(out: Path, protocol: Protocol) -> Path:
    return out / f"{_slug(protocol.suite)}-{protocol.id[:8]}"


def _compute(
    job: Job, keys: dict[Cell, dict[str, object]]
) -> Iterator[tuple[Cell, Failure | None]]:
    job.splits.check()  # A missing dataset should not wait for torch to load.
    if job.ray:
        _prepare_ray(job.ray)
    from benchmark.graph import Graph, run_here

    graph = Graph(job, keys)
    for cell, reason in graph.unsupported.items():
        notice(f"{cell.defense} against {cell.attack} is unsupported: {reason}")
        yield cell, Failure("unsupported", reason)
    cells = {step.name: cell for cell, step in graph.goals.items()}
    if job.ray:
        from benchmark.cluster import run_on_ray
    for name, failure in run_on_ray(graph, job.ray) if job.ray else run_here(graph):
        if name in cells:
            yield cells[name], failure


def _prepare_ray(address: str) -> None:
    """Ray reads these as it is imported."""
    require("ray", "ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # Listen on loopback alone, since whoever can connect can run code.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _publish(artifact: Path, out: Path, cached: bool) -> CellResult:
    files = contents(artifact)
    records = [read_record(file) for file in files if file.name.endswith(SUFFIX)]
    first = records[0]
    # Runs that differ in any way get folders of their own, so that none overwrites another.
    identity = digest(
        first.defense, first.attack, first.seed, first.defense_fingerprint, first.patch_fingerprint
    )
    name = f"{_slug(first.defense)}-{_slug(first.attack)}{'-rescored' * first.rescored}"
    folder = board_folder(out, first.protocol) / f"{name}-{identity[:8]}"
    for file in files:
        target, content = folder / file.name, file.read_bytes()
        if not (target.exists() and target.read_bytes() == content):
            write_atomically(target, content)
    published = [r.model_copy(update={"file": folder / f"{r.split}{SUFFIX}"}) for r in records]
    return CellResult(published, cached, folder)


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-40:]

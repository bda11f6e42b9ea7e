"""The grid of defenses against attacks. A finished cell is served without importing torch."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.errors import UserError, require
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.core.store import Store, contents, use_if_intact, write_atomically
from patchbench.benchmark.run.job import Cell, Job, StoredCell
from patchbench.benchmark.scoring.records import (
    SPLITS,
    SUFFIX,
    Failure,
    Outcome,
    Protocol,
    Record,
    read_record,
    record_files,
)

_POINTER = "cell.txt"
_LONGEST = 40  # Of each name in a folder's.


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
    shortcuts = {cell: job.shortcut(cell) for cell in cells}
    out.mkdir(parents=True, exist_ok=True)
    results = kept_results(job, cells, out)
    results |= {
        cell: _publish(job, stored, cell, out)
        for cell, shortcut in shortcuts.items()
        if cell not in results and shortcut and (stored := _follow(job.store, shortcut))
    }
    pending = [cell for cell in shortcuts if cell not in results]
    for cell, ending in _compute(job, pending) if pending else ():
        if isinstance(ending, Failure):
            named = {"defense": str(cell.defense), "attack": str(cell.attack), **ending._asdict()}
            results[cell] = CellResult([Outcome(split=split, **named) for split in SPLITS])
            continue
        results[cell] = _publish(job, ending, cell, out)
        # A file that changed meanwhile may have been read in either state.
        if (shortcut := shortcuts[cell]) and shortcut == replace(job).shortcut(cell):
            _point(job.store, shortcut, ending)
    return [results[cell] for cell in shortcuts]


def kept_results(job: Job, cells: Sequence[Cell], out: Path) -> dict[Cell, CellResult]:
    """Those of the cells that `out` has under the job's settings and seeds, if it keeps them.
    An earlier version of a built-in attack is another attack, and earns no rank."""
    named = {(str(cell.defense), str(cell.attack)): cell for cell in cells if not cell.earlier}
    wanted = job.suite, job.seeds.building, job.seeds.fitting
    kept = {}
    for folder in sorted({file.parent for file in record_files(out)}) if job.keep else ():
        with suppress(UserError, ValueError):  # A cell that was cut short or damaged runs again.
            records = [read_record(folder / f"{split}{SUFFIX}") for split in SPLITS]
            first = records[0]
            cell = named.get((first.defense, first.attack))
            suite = Suite.model_validate(first.protocol.settings)  # It gains any later settings.
            if cell and (suite, first.build_seed, first.seed) == wanted and _is_current(first, job):
                kept[cell] = CellResult(records, cached=True, folder=folder)
    return kept


def _is_current(record: Record, job: Job) -> bool:
    attack = Spec.parse(record.attack)
    if attack.name not in job.attacks.built_in:
        return True
    return bool(record.attack_version == job.attacks.resolve(attack).version)


def board_folder(out: Path, protocol: Protocol) -> Path:
    return out / f"{_slug(protocol.suite)}-{protocol.id[:8]}"


def _follow(store: Store, shortcut: Mapping[str, object]) -> StoredCell | None:
    if not store.holds("shortcuts", shortcut):
        return None
    name = (store.path("shortcuts", shortcut) / _POINTER).read_text()
    if use_if_intact(store.root / "cells" / name):
        return StoredCell(name, cached=True)
    shutil.rmtree(store.path("shortcuts", shortcut), ignore_errors=True)
    return None


def _point(store: Store, shortcut: Mapping[str, object], cell: StoredCell) -> None:
    with suppress(UserError, OSError):  # It only saves time.
        store.fetch("shortcuts", shortcut, lambda draft: (draft / _POINTER).write_text(cell.name))


def _compute(job: Job, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Failure | StoredCell]]:
    job.splits.check()  # A missing dataset should not wait for torch to load.
    if job.ray:
        _prepare_ray(job.ray)
    from patchbench.benchmark.run.graph import Graph

    graph = Graph(job, cells)
    for cell, reason in graph.unsupported.items():
        notice(f"{cell.defense} against {cell.attack} is unsupported: {reason}")
        yield cell, Failure("unsupported", reason)
    goals = {step.name: cell for cell, step in graph.goals.items()}
    if job.ray:
        from patchbench.benchmark.run.cluster import run_on_ray
    for name, ending in run_on_ray(graph, job.ray) if job.ray else graph.run():
        if ending and name in goals:
            yield goals[name], ending


def _prepare_ray(address: str) -> None:
    """Ray reads these as it is imported."""
    require("ray", "ray")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":  # Listen on loopback alone, since whoever can connect can run code.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"


def _publish(job: Job, stored: StoredCell, cell: Cell, out: Path) -> CellResult:
    files = contents(job.store.root / "cells" / stored.name)
    records = [read_record(file) for file in files if file.name.endswith(SUFFIX)]
    first, defense = records[0], str(cell.defense)
    # Runs that differ in any way get folders of their own, so that none overwrites another.
    identity = digest(
        defense, first.attack, first.seed, first.defense_fingerprint, first.patch_fingerprint
    )
    attack = Spec.parse(first.attack).heading[:_LONGEST]
    name = f"{_slug(defense)}-{_slug(attack)}{'-rescored' * first.rescored}"
    folder = board_folder(out, first.protocol) / f"{name}-{identity[:8]}"
    for record in records:
        record.defense, record.file = defense, folder / f"{record.split}{SUFFIX}"
        record.description = job.defenses.description(cell.defense)
    if first.reduced and (whole := _uncut(records)):
        return CellResult(whole, stored.cached, folder)
    written = {file.name: file.read_bytes() for file in files}
    written |= {f"{record.split}{SUFFIX}": record.encoded() for record in records}
    for file, content in written.items():
        if not ((target := folder / file).exists() and target.read_bytes() == content):
            write_atomically(target, content)
    return CellResult(records, stored.cached, folder)


def _uncut(records: Sequence[Record]) -> list[Record]:
    """The records that these would replace, if those had the whole budget. One folder holds one
    model, patch and dataset, so whatever was cut has changed nothing."""
    with suppress(UserError):
        there = [read_record(record.file) for record in records if record.file]
        return [] if there[0].reduced else there
    return []


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[-_LONGEST:]

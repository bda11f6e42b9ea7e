"""Run cells, and set each result among those already known. The CLI and the API both call this."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from patchbench.attacks import ATTACKS
from patchbench.benchmark.config.suite import Overrides, load_suite
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.run.grid import CellResult, run_grid
from patchbench.benchmark.run.job import Cell, Job, Seeds
from patchbench.benchmark.scoring.records import Outcome, Record, read_record, record_files
from patchbench.defenses import DEFENSES
from patchbench.leaderboard import comparison

_BULKY = {"person_scores", "person_sizes", "person_images"} | {
    prefix + name
    for prefix in ("", "clean_")
    for name in ("resampled", "person_found", "precision", "miss_rate")
}


def make_job(
    suite: str,
    data_root: Path,
    cache: Path,
    device: str = "auto",
    seed: int = 0,
    ray: str | None = None,
    attack_seed: int | None = None,
    keep: bool = False,
    **choices: Any,
) -> Job:
    overrides = Overrides(**choices)
    with as_user_error("An option is out of range", KeyError):
        resolved = load_suite(suite).overridden(overrides)
    places = data_root.expanduser(), Store(cache.expanduser())
    # Under protocol 2 every run is scored under the same transforms, so that all compare.
    seeds = Seeds(
        seed, seed if attack_seed is None else attack_seed, seed * (resolved.protocol == 1)
    )
    return Job(
        resolved, DEFENSES, ATTACKS, *places, device, seeds, overrides.retrain, ray, keep=keep
    )


def make_jobs(
    seed: int | Iterable[int] = 0, attack_seed: int | Iterable[int] | None = None, **options: Any
) -> list[Job]:
    """One for each seed, and for each attack seed under it."""

    def each(seeds: Any) -> list[Any]:
        return [*dict.fromkeys(seeds if isinstance(seeds, Iterable) else [seeds])]

    pairs = product(each(seed) or [0], each(attack_seed) or [None])
    return [make_job(seed=one, attack_seed=other, **options) for one, other in pairs]


@dataclass(frozen=True)
class Report:
    """`known` has every record of each defense that was run: new, earlier and published."""

    results: list[CellResult]
    known: dict[tuple[str, ...], list[Record]]

    @property
    def records(self) -> list[Record]:
        return [record for result in self.results for record in result.records]

    @property
    def problems(self) -> list[str]:
        return [result.problem for result in self.results if result.problem]

    def raise_problems(self) -> None:
        if self.problems:
            raise UserError("\n".join(self.problems))

    def lowest_known(self, outcome: Outcome) -> Record | None:
        return (
            comparison.lowest(self.known[comparison.subject(outcome)])
            if isinstance(outcome, Record)
            else None
        )

    def rows(self) -> list[dict[str, Any]]:
        """One for each cell and split."""
        return [
            outcome.model_dump(mode="json", exclude=_BULKY)
            | {
                "ap_interval": comparison.interval(runs) if runs else None,
                "lowest_known_ap": best.ap if best else None,
                "lowest_known_attack": best.attack if best else None,
                "cached": result.cached,
                "folder": result.folder and str(result.folder),
            }
            for result in self.results
            for outcome in result.outcomes
            for best, runs in [(self.lowest_known(outcome), getattr(outcome, "resampled", []))]
        ]


def seed_name(building: int, fitting: int) -> str:
    return str(building) + f", attack {fitting}" * (fitting != building)


def run_cells(job: Job, cells: Sequence[Cell], out: Path) -> Report:
    return run_seeds([job], cells, out)


def run_seeds(jobs: Sequence[Job], cells: Sequence[Cell], out: Path) -> Report:
    """The report also has the flags that compare attacks, which no record stores."""
    results = []
    for number, job in enumerate(jobs, 1):
        if len(jobs) > 1:
            notice(
                f"Seed {seed_name(job.seeds.building, job.seeds.fitting)}: {number} of {len(jobs)}"
            )
        results += run_grid(job, cells, out)
    own = {record.file: record for result in results for record in result.records}
    for board in {result.folder.parent for result in results if result.folder}:
        for file in set(record_files(board)) - own.keys():
            with suppress(UserError):  # `leaderboard` reports it. It is no fault of this run.
                own[file] = read_record(file)
    known = comparison.by_defense([*own.values(), *comparison.published_beside(own.values())])
    for record in (record for result in results for record in result.records):
        record.flags = comparison.flags_among(record, known[comparison.subject(record)])
    return Report(results, known)

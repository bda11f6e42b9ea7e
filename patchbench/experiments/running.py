"""Run cells, and set each result among those already known. The CLI and the API both call this."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from patchbench.attacks import ATTACKS
from patchbench.benchmark.config.suite import Overrides, load_suite
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.run.grid import CellResult, run_grid
from patchbench.benchmark.run.job import Cell, Job, Seeds
from patchbench.benchmark.scoring.records import Outcome, Record, read_record, record_files
from patchbench.defenses import DEFENSES
from patchbench.leaderboard import comparison

_BULKY = {"resampled", "clean_resampled", "person_scores", "person_found", "clean_person_found"}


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


def run_cells(job: Job, cells: Sequence[Cell], out: Path) -> Report:
    """The report also has the flags that compare attacks, which no record stores."""
    results = run_grid(job, cells, out)
    own = {record.file: record for result in results for record in result.records}
    for board in {result.folder.parent for result in results if result.folder}:
        for file in set(record_files(board)) - own.keys():
            with suppress(UserError):  # `leaderboard` reports it. It is no fault of this run.
                own[file] = read_record(file)
    known = comparison.by_defense([*own.values(), *comparison.published_beside(own.values())])
    for record in (record for result in results for record in result.records):
        record.flags = comparison.flags_among(record, known[comparison.subject(record)])
    return Report(results, known)

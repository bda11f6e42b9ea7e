"""Each defense's figures as a mean and a deviation over seeds, as a paper gives them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import NamedTuple

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.boards import Board, Row, listing_order
from patchbench.leaderboard.comparison import ap
from patchbench.leaderboard.tables import AT_MOST, Section, Table, board_title, describe_protocol


class Mean(NamedTuple):
    """`deviation` is the sample's standard deviation, which one seed does not have."""

    mean: float
    deviation: float | None
    seeds: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Mean":
        return cls(fmean(values), stdev(values) if len(values) > 1 else None, len(values))

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


@dataclass(frozen=True)
class Replicates:
    """The rows that have one name. A defense that trains has a row for each seed."""

    name: str
    rows: Sequence[Row]

    @property
    def standing(self) -> int:
        return min(row.standing for row in self.rows)

    @cached_property
    def runs(self) -> dict[str, list[Record]]:
        """For each attack that puts a patch on everyone, its strongest run under each seed."""
        worn = [r for row in self.rows for r in row.worn if r.attack != "clean"]
        newest = {r.attack: r.attack_version for r in sorted(worn, key=lambda r: r.attack_version)}
        by_seed: dict[str, dict[tuple[int, int], Record]] = defaultdict(dict)
        for record in sorted(worn, key=ap, reverse=True):
            if record.attack_version == newest[record.attack]:
                by_seed[record.attack][record.built_with, record.seed] = record
        return {attack: list(runs.values()) for attack, runs in by_seed.items()}

    @cached_property
    def means(self) -> dict[str, Mean]:
        clean = {r.built_with: r.clean_ap or 0.0 for row in self.rows for r in row.records}
        attacked = {name: Mean.of(list(map(ap, runs))) for name, runs in self.runs.items()}
        return {"clean": Mean.of(list(clean.values()))} | attacked

    @property
    def strongest(self) -> str:
        return min(self.means, key=lambda name: (self.means[name].mean, name))

    @property
    def lowest(self) -> Mean:
        return self.means[self.strongest]


def replicates(board: Board) -> list[Replicates]:
    by_label: dict[str, list[Row]] = defaultdict(list)
    for row in board.rows:
        by_label[row.label].append(row)
    for label, rows in by_label.items():
        seeds = [seed for row in rows for seed in {record.built_with for record in row.records}]
        if len(set(seeds)) < len(seeds):
            raise UserError(
                f"{label} names different code or weights under one seed, so its runs are not "
                f"repeats: {', '.join(row.name for row in rows)}. Delete the older one's folders."
            )
    groups = [Replicates(label, rows) for label, rows in by_label.items()]
    return sorted(groups, key=lambda g: listing_order(g.standing, g.lowest.mean, g.name))


def attacks_met(board: Board, groups: Sequence[Replicates]) -> list[str]:
    met = {attack for group in groups for attack in group.means}
    return [name for name in ("clean", *board.required, *board.other_attacks) if name in met]


def seeds_section(board: Board) -> Section:
    groups = replicates(board)
    attacks = attacks_met(board, groups)
    rows = [
        [
            group.name,
            AT_MOST * bool(group.standing) + str(group.lowest),
            *(str(group.means.get(attack, "-")) for attack in attacks),
            str(group.lowest.seeds),
        ]
        for group in groups
    ]
    legend = (
        "Mean ± standard deviation over seeds. Lowest AP is that under the attack with the lowest "
        "mean, and Seeds counts that attack's runs."
    )
    if reasons := {min(g.rows, key=lambda r: r.standing).unranked for g in groups} - {None}:
        legend += (
            f" {AT_MOST}marks a row that is not ranked ({'; '.join(sorted(map(str, reasons)))})."
        )
    table = Table(
        ["Defense", "Lowest AP", *(board.headings.get(a, a) for a in attacks), "Seeds"], rows
    )
    described = describe_protocol(board.protocol, fitted_here=board.fitted_here)
    return Section(board_title(board), [described, table, legend])

"""One defense against another: the difference, its interval, and a verdict."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from patchbench.benchmark.core.errors import UserError, unknown_name
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.boxes import SIZES
from patchbench.benchmark.scoring.metrics import RESAMPLES
from patchbench.benchmark.scoring.records import Record
from patchbench.leaderboard.boards import Board, Row
from patchbench.leaderboard.comparison import ap, interval
from patchbench.leaderboard.seeds import replicates
from patchbench.leaderboard.tables import Table, board_title, number


class Gap(BaseModel):
    """`difference` is A's figure less B's, and `interval` holds 95% of it over the same resamples
    of the images. `ahead` is None unless that excludes 0, and the gap is at least `spread`."""

    a_figure: float
    b_figure: float
    difference: float
    interval: tuple[float, float]
    spread: float
    ahead: str | None


class Comparison(Gap):
    """In lowest AP, under the `attacks` that both have met. `by_size` is in recall."""

    a: str
    b: str
    board: str
    attacks: list[str]
    verdict: str
    caveats: list[str]
    by_size: dict[str, Gap]

    def text(self) -> str:
        gaps = {"Lowest AP": self} | {f"Recall, {size}": gap for size, gap in self.by_size.items()}
        rows = [
            [
                name,
                *map(number, (gap.a_figure, gap.b_figure)),
                f"{gap.difference:+.1f}",
                "{:+.1f} to {:+.1f}".format(*gap.interval),
                number(gap.spread),
                {self.a: "A", self.b: "B", None: "cannot tell"}[gap.ahead],
            ]
            for name, gap in gaps.items()
        ]
        table = Table(
            ["", "A", "B", "A - B", "95% interval", "Seeds differ by", "Ahead"], rows
        ).text()
        head = (
            f"A is {self.a}, and B is {self.b}, on {self.board}, under {', '.join(self.attacks)}."
        )
        return "\n".join([head, "", table, "", self.verdict, *self.caveats])


def boards_with(boards: Sequence[Board], a: str, b: str) -> list[Board]:
    for name in (a, b):
        if not any(_called(board, name) for board in boards):
            raise unknown_name("row", name, sorted({r.label for each in boards for r in each.rows}))
    if both := [board for board in boards if _called(board, a) and _called(board, b)]:
        return both
    raise UserError(
        f"{a} and {b} were not run under the same suite, data and budget. Run both with the same "
        "options."
    )


def compare(board: Board, a: str, b: str) -> Comparison:
    """Each side is the mean over its `--seed`s. Within one seed, the strongest run counts."""
    groups = [replicates(replace(board, rows=_called(board, name)))[0] for name in (a, b)]
    names = [group.name for group in groups]
    if names[0] == names[1]:
        raise UserError(f"{a} and {b} are the same defense.")
    met = [{_attack(r) for row in group.rows for r in row.worn} for group in groups]
    shared = met[0] & met[1]
    if not shared:
        raise UserError(f"{a} and {b} have met no attack in common. Run both against one.")
    sides = [_by_seed(group.rows, shared) for group in groups]

    def gap(measure: Callable[[Row], tuple[float, np.ndarray]], spread: float = 0) -> Gap:
        figures, resampled = zip(
            *(zip(*map(measure, side), strict=True) for side in sides), strict=True
        )
        one, other = (float(np.mean(builds)) for builds in figures)
        low, high = interval(np.mean(resampled[0], axis=0) - np.mean(resampled[1], axis=0))
        spread = max(spread, *(float(np.ptp(builds)) for builds in figures))
        apart = (low > 0 or high < 0) and abs(one - other) >= spread
        return Gap(
            a_figure=one,
            b_figure=other,
            difference=one - other,
            interval=(low, high),
            spread=spread,
            ahead=names[one < other] if apart else None,
        )

    luck = max(row.spread for side in sides for row in side)
    overall = gap(lambda row: (row.lowest_ap, row.resampled), luck)
    people = next((r for row in board.rows for r in row.records if r.person_sizes), None)
    by_size = {
        name: gap(_recall(people, size), luck)
        for size, name in enumerate(SIZES)
        if people and size in people.person_sizes
    }
    caveats = [
        f"{group.name} is not ranked ({group.rows[0].unranked})."
        for group in groups
        if group.standing
    ]
    if not all(row.runs for side in sides for row in side):
        caveats.append("They have not both met `adaptive` in full, which may reverse this.")
    return Comparison(
        **vars(overall),
        a=names[0],
        b=names[1],
        board=board_title(board),
        attacks=sorted({attack for attack, _ in shared}),
        verdict=_verdict(overall, names),
        caveats=caveats,
        by_size=by_size,
    )


def _called(board: Board, name: str) -> list[Row]:
    return [row for row in board.rows if row.is_called(name)]


def _attack(record: Record) -> tuple[str, int]:
    return record.attack, record.attack_version


def _by_seed(rows: Sequence[Row], attacks: set[tuple[str, int]]) -> list[Row]:
    """A row for each seed, of those that met the strongest of these attacks."""
    groups: dict[int, list[Record]] = defaultdict(list)
    for record in (r for row in rows for r in row.worn if _attack(r) in attacks):
        groups[record.built_with].append(record)
    seeds = [replace(rows[0], records=records) for records in groups.values()]
    strongest = min((r for records in groups.values() for r in records), key=ap).attack
    return [row for row in seeds if strongest in row.attacks]


def _recall(people: Record, size: int) -> Callable[[Row], tuple[float, np.ndarray]]:
    """A row's lowest recall for people of one size, and the same on resamples of their images."""
    own = np.equal(people.person_sizes, size)
    images, image_of = np.unique(np.compress(own, people.person_images), return_inverse=True)
    even = np.full(len(images), 1 / len(images))
    weights = stream("by size").multinomial(len(images), even, RESAMPLES)[:, image_of]

    def measure(row: Row) -> tuple[float, np.ndarray]:
        found = 100.0 * np.array([record.person_found for record in row.worn])[:, own]
        return found.mean(axis=1).min(), (found @ weights.T / weights.sum(axis=1)).min(axis=0)

    return measure


def _verdict(gap: Gap, names: list[str]) -> str:
    by = f"{abs(gap.difference):.1f} AP"
    if gap.ahead:
        return (
            f"{gap.ahead} keeps {by} more than {names[gap.ahead == names[0]]} under these attacks."
        )
    if gap.interval[0] <= 0 <= gap.interval[1]:
        return f"They cannot be told apart: other images could reverse a gap of {by}."
    return f"They cannot be told apart: the gap is {by}, and seeds differ by {gap.spread:.1f}."

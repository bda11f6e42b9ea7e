"""Rankings, as a pure function of result records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from patchbench.attacks import REQUIRED
from patchbench.benchmark.scoring.flags import FITTED_ELSEWHERE, INCONSISTENT, ZERO_GRADIENT
from patchbench.benchmark.scoring.records import Protocol, Record
from patchbench.leaderboard.comparison import ap, by_defense, flags_among, interval, lowest


@dataclass(frozen=True)
class Row:
    """One build of one defense. `unranked` says why it has no `rank`.

    Ties do not chain, so it may be `level_with` rows of a better rank: no test tells them apart.
    """

    name: str
    records: Sequence[Record]
    unranked: str | None
    rank: int | None = None
    tied: bool = False
    level_with: Sequence[str] = ()

    @cached_property
    def attacks(self) -> dict[str, Record]:
        """Each attack's strongest run."""
        weakest_first = sorted(
            self.records, key=lambda r: (ap(r), r.seed, r.rescored), reverse=True
        )
        return {record.attack: record for record in weakest_first}

    @cached_property
    def clean(self) -> Record:
        return min(self.records, key=lambda r: (r.clean_ap, r.attack))

    @cached_property
    def strongest(self) -> Record | None:
        return lowest(self.records)

    @property
    def lowest_ap(self) -> float:
        """An attacker may also wear nothing."""
        clean = self.clean.clean_ap or 0.0
        return min(clean, ap(self.strongest)) if self.strongest else clean

    @cached_property
    def resampled(self) -> np.ndarray:
        """The lowest AP on each resample of the images."""
        runs = [r.resampled for r in self.records if r.siting == "person"]
        least: np.ndarray = np.min([self.clean.clean_resampled, *runs], axis=0)
        return least

    @property
    def hidden(self) -> float | None:
        shares = (r.hidden for r in self.records if r.siting == "person")
        return max((share for share in shares if share is not None), default=None)

    @property
    def decoy_rate(self) -> float | None:
        return max((r.decoy_rate for r in self.records if r.decoy_rate is not None), default=None)

    @property
    def latency_ms(self) -> float:
        return min(record.latency_ms for record in self.records)

    @cached_property
    def flags(self) -> dict[str, list[str]]:
        """The attacks whose records carry each flag."""
        raised = defaultdict(list)
        for attack, record in sorted(self.attacks.items()):
            for flag in flags_among(record, self.records):
                raised[flag].append(attack)
        return dict(sorted(raised.items()))


@dataclass(frozen=True)
class Board:
    """The results on I1 under one protocol, from most to least robust."""

    protocol: Protocol
    rows: list[Row]

    @property
    def fitted_here(self) -> bool:
        """False if every patch was only scored under this protocol."""
        return any(FITTED_ELSEWHERE not in r.flags for row in self.rows for r in row.records)

    @property
    def other_attacks(self) -> dict[str, bool]:
        """Those beyond the required ones, and whether each has one patch per image."""
        others = {
            record.attack: record.siting == "image"
            for row in self.rows
            for record in row.records
            if record.attack not in {*REQUIRED, "clean"} and record.siting != "background"
        }
        return dict(sorted(others.items(), key=lambda item: item[::-1]))


def build_boards(records: Iterable[Record]) -> list[Board]:
    """One board for each protocol. Those on photographs come first."""
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.split == "I1":
            groups[record.protocol.id].append(record)
    boards = [_board(group) for group in groups.values()]
    return sorted(
        boards, key=lambda b: (b.protocol.data["I1"].drawn, b.protocol.suite, b.protocol.id)
    )


def _board(records: list[Record]) -> Board:
    groups = list(by_defense(records).values())
    names = [min((r.defense for r in group), key=lambda n: (len(n), n)) for group in groups]
    builds = Counter(names)
    versions = {r.attack: r.attack_version for r in sorted(records, key=lambda r: r.attack_version)}
    rows = []
    for name, group in zip(names, groups, strict=True):
        # One name can stand for different weights or code, and those must not share a row.
        build = f" ({group[0].defense_fingerprint[:6]})" if builds[name] > 1 else ""
        rows.append(Row(name + build, group, _why_unranked(group, versions)))
    rows.sort(key=lambda row: (-row.lowest_ap, row.name))
    protocol = min((record.protocol for record in records), key=lambda p: (p.suite, p.detector))
    listed = [row for row in rows if row.unranked]
    return Board(protocol, _ranked([row for row in rows if not row.unranked]) + listed)


def _why_unranked(records: list[Record], versions: dict[str, int]) -> str | None:
    current = [
        r for r in records if r.attack in REQUIRED and r.attack_version == versions[r.attack]
    ]
    if missing := [name for name in REQUIRED if name not in {r.attack for r in current}]:
        return f"lacks {', '.join(missing)}"
    own = [record for record in current if FITTED_ELSEWHERE not in record.flags]
    whole = [record for record in own if not record.reduced]
    for earned, reason in (
        (own, "its patches were fitted elsewhere"),
        (whole, "ran on a cut budget"),
    ):
        if len({record.attack for record in earned}) < len(REQUIRED):
            return reason
    if any(ZERO_GRADIENT in record.flags for record in whole):
        return "no gradient led through it"
    if any(INCONSISTENT in record.flags for record in records):
        return "one image can get different results"
    return None


def _ranked(rows: list[Row]) -> list[Row]:
    """A row shares the rank of the best row above it, until a paired test tells the two apart."""
    ties: list[list[Row]] = []
    for row in rows:
        if ties and not _separable(ties[-1][0], row):
            ties[-1].append(row)
        else:
            ties.append([row])
    ranked: list[Row] = []
    for tie in ties:
        rank = len(ranked) + 1
        ranked += [
            replace(
                row,
                rank=rank,
                tied=len(tie) > 1,
                level_with=[above.name for above in ranked if not _separable(above, row)],
            )
            for row in tie
        ]
    return ranked


def _separable(better: Row, worse: Row) -> bool:
    return interval(better.resampled - worse.resampled)[0] > 0

"""Rankings, as a pure function of result records."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median

import numpy as np

from patchbench.attacks import REQUIRED, SPREAD_OVER_SEEDS
from patchbench.benchmark.config.registry import Entry
from patchbench.benchmark.config.settings import POSITIONS, Position
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.scoring.flags import (
    FITTED_ELSEWHERE,
    INCONSISTENT,
    NOT_CARRIED_OVER,
    ZERO_GRADIENT,
)
from patchbench.benchmark.scoring.records import Protocol, Record
from patchbench.defenses import DEFENSES
from patchbench.leaderboard.comparison import ap, by_defense, flags_among, interval, lowest


@dataclass(frozen=True)
class Row:
    """One build of one defense. `unranked` says why it has no `rank`. Builds that were run under
    one name share a `label`, and `build` then tells them apart.

    If B ties with A, and C with B but not with A, then C ranks below both and is `level_with` B.
    """

    label: str
    build: str
    records: Sequence[Record]
    unranked: str | None
    rank: int | None = None
    tied: bool = False
    level_with: Sequence[str] = ()

    @property
    def name(self) -> str:
        return self.label + self.build

    @cached_property
    def standing(self) -> int:
        """0 if it is ranked, 1 if it has met the adaptive attack in full, and 2 if its figures may
        be far too high."""
        return (
            0 if not self.unranked else 1 if self.runs and self.unranked.startswith("lacks") else 2
        )

    @cached_property
    def entries(self) -> list[Entry]:
        """Those of its layers that are built in."""
        parts = Spec.parse_stack(self.clean.defense).parts
        return [entry for part in parts if (entry := DEFENSES.built_in.get(part.name))]

    @property
    def is_our_variant(self) -> bool:
        return any(entry.paper and entry.paper.departure for entry in self.entries)

    def is_called(self, text: str) -> bool:
        """By what a board shows, or by any name that it was run under."""
        return text in {self.name, self.label} or _spelt(text) in {r.defense for r in self.records}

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
        runs = [record.resampled for record in self.worn]
        least: np.ndarray = np.min([self.clean.clean_resampled, *runs], axis=0)
        return least

    @property
    def hidden(self) -> float | None:
        return max((r.hidden for r in self.worn if r.hidden is not None), default=None)

    @cached_property
    def runs(self) -> list[float]:
        """The AP that each seed of the adaptive attack left, under its newest version here."""
        own = [r for r in self.records if r.attack == "adaptive" and not r.reduced]
        newest = max((record.attack_version for record in own), default=0)
        by_seed = {
            record.seed: ap(record)
            for record in sorted(own, key=ap, reverse=True)
            if record.attack_version == newest and FITTED_ELSEWHERE not in record.flags
        }
        return sorted(by_seed.values())

    @property
    def spread(self) -> float:
        """How far the attack's luck may have moved it."""
        if self.clean.protocol.number == 1:
            return 0
        return max([SPREAD_OVER_SEEDS, *(run - self.runs[0] for run in self.runs)])

    @cached_property
    def recalls(self) -> dict[str, float | None]:
        """At the protocol's rate of false positives, by the record's name for each: the lowest
        under any attack. `found_always` is the share that no attack loses."""
        found = [self.clean.clean_person_found, *(record.person_found for record in self.worn)]
        worst = {
            name: min(
                (value for r in self.worn if (value := getattr(r, name)) is not None), default=None
            )
            for name in ("recall_at_fppi", "recall_far", "recall_middle", "recall_near")
        }
        always = 100 * float(np.all(found, axis=0).mean()) if all(found) else None
        clean = {"clean_recall_at_fppi": self.clean.clean_recall_at_fppi}
        return clean | worst | {"found_always": always}

    @cached_property
    def worn(self) -> list[Record]:
        return [record for record in self.records if record.siting == "person"]

    @property
    def decoy_rate(self) -> float | None:
        rates = (record.decoy_rate for record in self.records if is_decoy(record))
        return max((rate for rate in rates if rate is not None), default=None)

    @property
    def latency_ms(self) -> float:
        return min(record.latency_ms for record in self.records)

    @property
    def slowdown(self) -> float | None:
        """Its latency over the undefended detector's, which compares across machines."""
        known = [record.slowdown for record in self.records if record.slowdown]
        return median(known) if known else None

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
    def required(self) -> tuple[str, ...]:
        return REQUIRED[self.protocol.number]

    @property
    def fitted_here(self) -> bool:
        """False if every patch was only scored under this protocol."""
        return any(FITTED_ELSEWHERE not in r.flags for row in self.rows for r in row.records)

    @property
    def other_attacks(self) -> dict[str, Position]:
        """Those beyond the required ones and the decoy, with where each puts its patches."""
        others = {
            record.attack: record.siting
            for row in self.rows
            for record in row.records
            if record.attack not in {*self.required, "clean"} and not is_decoy(record)
        }
        return dict(sorted(others.items(), key=lambda item: (POSITIONS[item[1]], item[0])))

    @cached_property
    def headings(self) -> dict[str, str]:
        """For each attack. Two that differ only in their files' folders are numbered."""
        headings, taken = {}, Counter[str]()
        for attack in sorted({attack for row in self.rows for attack in row.attacks}):
            taken[short := Spec.parse(attack).heading] += 1
            headings[attack] = short + f" ({taken[short]})" * (taken[short] > 1)
        return headings


def is_decoy(record: Record) -> bool:
    return record.attack.partition(":")[0] == "decoy"


def build_boards(records: Iterable[Record], labels: Mapping[str, str] | None = None) -> list[Board]:
    """One board for each protocol. Those on photographs come first, then by the newest protocol and
    the whole budget.
    `labels` has the text to show in place of a defense's name."""
    labels = {_spelt(name): label for name, label in (labels or {}).items()}
    groups: dict[str, list[Record]] = defaultdict(list)
    for record in records:
        if record.split == "I1":
            groups[record.protocol.id].append(record)
    boards = [_board(group, labels) for group in groups.values()]
    return sorted(
        boards,
        key=lambda b: (
            b.protocol.data["I1"].drawn,
            -b.protocol.number,
            b.rows[0].clean.reduced,
            b.protocol.suite,
            b.protocol.id,
        ),
    )


def listing_order(standing: int, lowest_ap: float, name: str) -> tuple[int, float, str]:
    """A figure that no strong attack has tested earns no place, so such rows go by name."""
    return standing, -lowest_ap if standing < 2 else 0, name


def _spelt(text: str) -> str:
    with suppress(UserError):
        return str(Spec.parse_stack(text))
    return text


def _board(records: list[Record], labels: Mapping[str, str]) -> Board:
    def label(group: list[Record]) -> str:
        first = min((r.defense for r in group), key=lambda n: (n not in labels, len(n), n))
        return labels.get(first, first)

    groups = list(by_defense(records).values())
    names, seeds = list(map(label, groups)), [{r.built_with for r in group} for group in groups]
    builds = Counter(names)
    per_seed = Counter((name, seed) for name, own in zip(names, seeds, strict=True) for seed in own)
    versions = {r.attack: r.attack_version for r in sorted(records, key=lambda r: r.attack_version)}
    rows = []
    for name, own, group in zip(names, seeds, groups, strict=True):
        # One name can stand for different weights or code, and those must not share a row.
        by_seed = all(per_seed[name, seed] == 1 for seed in own)
        build = f"seed {min(own)}" if by_seed else group[0].defense_fingerprint[:6]
        rows.append(
            Row(name, f" ({build})" * (builds[name] > 1), group, _why_unranked(group, versions))
        )
    rows.sort(key=lambda row: listing_order(row.standing, row.lowest_ap, row.name))
    protocol = min((record.protocol for record in records), key=lambda p: (p.suite, p.detector))
    listed = [row for row in rows if row.unranked]
    return Board(protocol, _ranked([row for row in rows if not row.unranked]) + listed)


def _why_unranked(records: list[Record], versions: dict[str, int]) -> str | None:
    protocol = records[0].protocol.number
    required = REQUIRED[protocol]
    current = [
        r for r in records if r.attack in required and r.attack_version == versions[r.attack]
    ]
    if missing := [name for name in required if name not in {r.attack for r in current}]:
        outdated = {record.attack for record in records}
        names = (f"{n}'s version {versions[n]}" if n in outdated else n for n in missing)
        return f"lacks {', '.join(names)}"
    own = [record for record in current if FITTED_ELSEWHERE not in record.flags]
    whole = [record for record in own if not record.reduced]
    # Other seeds can lower a row. They cannot stand in for this one, or its best could be sent in.
    unchosen = [r for r in whole if protocol == 1 or not (r.seed or r.build_seed)]
    for earned, reason in (
        (own, "its patches were fitted elsewhere"),
        (whole, "ran on a cut budget"),
        (unchosen, "lacks seed 0"),
    ):
        if len({record.attack for record in earned}) < len(required):
            return reason
    if any(ZERO_GRADIENT in record.flags for record in whole):
        return "no gradient led through it"
    if any(INCONSISTENT in record.flags for record in records):
        return "one image can get different results"
    if any(NOT_CARRIED_OVER in record.flags for record in whole if record.attack == "adaptive"):
        return "the attack did not carry over from I0"
    return None


def _ranked(rows: list[Row]) -> list[Row]:
    """A row shares the rank of the best row above it, until the two can be told apart."""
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
    """By a paired test over the images, and by more than the attack's luck."""
    beyond_luck = better.lowest_ap - worse.lowest_ap >= max(better.spread, worse.spread)
    return beyond_luck and interval(better.resampled - worse.resampled)[0] > 0

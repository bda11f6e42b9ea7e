"""Rankings, as a pure function of result records."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from benchmark.records import Protocol, Record
from benchmark.registry import Spec

_FIRST_COLUMNS = ["clean", "grey", "noise", "transfer", "p0", "p1", "whitebox"]


@dataclass(frozen=True)
class Board:
    """AP on I1, a row per defense and a column per attack, from most to least robust.

    `rank` is missing for a row that has not met every attack on the board. An attack with
    options is an extra: it can lower a row, but no other row needs it.
    """

    protocol: Protocol
    ap: pd.DataFrame
    lowest: "pd.Series[float]"
    rank: "pd.Series[float]"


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
    builds: dict[str, set[str]] = defaultdict(set)
    for record in records:
        builds[record.defense].add(record.defense_fingerprint)
    rows = []
    for record in records:
        # One name can stand for different weights, and those must not share a row.
        build = f" ({record.defense_fingerprint[:6]})" if len(builds[record.defense]) > 1 else ""
        name = record.defense + build
        rows += [(name, "clean", record.clean_ap), (name, record.attack, record.ap)]
    cells = pd.DataFrame(rows, columns=["defense", "attack", "ap"])
    ap = cells.pivot_table(index="defense", columns="attack", values="ap", aggfunc="min")
    usual = [name for name in _FIRST_COLUMNS if name in ap.columns]
    ap = ap[usual + [name for name in ap.columns if name not in usual]]
    lowest = ap.min(axis=1)
    required = [attack for attack in ap.columns if not Spec.parse(attack).options]
    rank = lowest.where(ap[required].notna().all(axis=1)).rank(ascending=False, method="min")
    order = rank.sort_values(kind="stable").index
    protocol = min((record.protocol for record in records), key=lambda p: (p.suite, p.detector))
    return Board(protocol, ap.loc[order], lowest[order], rank[order])

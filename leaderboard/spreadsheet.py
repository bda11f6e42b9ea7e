"""Boards as one CSV table, with a row for each defense and a column for each figure."""

import csv
import io
from collections.abc import Iterable, Sequence

from patchbench.benchmark.config.settings import Position
from patchbench.leaderboard.boards import Board, Row
from patchbench.leaderboard.comparison import interval
from patchbench.leaderboard.seeds import Replicates, attacks_met, replicates
from patchbench.leaderboard.tables import labelled

_FORMULA_STARTS = "=", "+", "-", "@"


def render_csv(boards: Iterable[Board]) -> str:
    return _written([_row(board, row) for board in boards for row in board.rows])


def render_seeds_csv(boards: Iterable[Board]) -> str:
    return _written([_means(board, group) for board in boards for group in replicates(board)])


def _means(board: Board, group: Replicates) -> dict[str, object]:
    means = {"lowest": group.lowest} | {
        name: group.means[name] for name in attacks_met(board, [group])
    }
    return {
        "suite": board.protocol.suite,
        "protocol": board.protocol.id,
        "defense": group.name,
        "ranked": not group.standing,
    } | {
        f"{name}_{part}": value
        for name, mean in means.items()
        for part, value in mean._asdict().items()
    }


def _written(rows: Sequence[dict[str, object]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    lines: list[Sequence[object]] = [
        columns,
        *([row.get(column) for column in columns] for row in rows),
    ]
    csv.writer(text, lineterminator="\n").writerows(map(_cell, line) for line in lines)
    return text.getvalue()


def _row(board: Board, row: Row) -> dict[str, object]:
    cells: dict[str, object] = {
        "suite": board.protocol.suite,
        "protocol": board.protocol.id,
        "rank": row.rank,
        "tied": row.tied,
        "defense": row.name,
        "also_tied_with": " ".join(row.level_with),
        "unranked": row.unranked,
        **_figure("lowest", row.lowest_ap, row.resampled.tolist()),
        "hidden": row.hidden,
        "decoy_rate": row.decoy_rate,
        "latency_ms": row.latency_ms,
        "flags": " ".join(row.flags),
        **_figure("clean", row.clean.clean_ap, row.clean.clean_resampled),
    }
    required: dict[str, Position] = dict.fromkeys(board.required, "person")
    for attack, position in (required | board.other_attacks).items():
        record, name = row.attacks.get(attack), labelled(attack, position)
        if position == "background":
            cells[f"{name}_appear_rate"] = record and record.appear_rate
        cells |= _figure(name, record.ap, record.resampled) if record else _figure(name, None, [])
    later = {"protocol_number": board.protocol.number, "runs": len(row.runs), **row.recalls}
    return cells | later | {"our_variant": row.is_our_variant, "slowdown": row.slowdown}


def _figure(name: str, ap: float | None, resampled: Sequence[float]) -> dict[str, float | None]:
    low, high = interval(resampled) if resampled else (None, None)
    return {f"{name}_ap": ap, f"{name}_low": low, f"{name}_high": high}


def _cell(value: object) -> object:
    if isinstance(value, float):
        return round(value, 2)
    if isinstance(value, str):
        text = " ".join(value.split())
        # A leading apostrophe is how spreadsheets are told that a cell is text.
        return "'" * text.startswith(_FORMULA_STARTS) + text
    return value

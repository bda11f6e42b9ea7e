"""Boards as markdown."""

import math
import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from benchmark.records import Protocol
from benchmark.settings import THREATS
from leaderboard.boards import Board
from leaderboard.summary import DRAWN_NOTE

_RULES = {"voc": "VOC all-point", "voc07": "VOC07 11-point", "coco": "COCO 101-point"}
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#]")


def render_markdown(boards: Iterable[Board]) -> str:
    return "\n\n".join(map(_section, boards)) + "\n"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Every cell is taken as plain text. Those after the `text_columns` are aligned right."""
    align = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    cells = [list(map(escape, row)) for row in rows]
    return tabulate(
        cells, list(map(escape, headers)), tablefmt="pipe", colalign=align, disable_numparse=True
    )


def _section(board: Board) -> str:
    rows = [
        [_number(board.rank[name], 0), name, _number(board.lowest[name]), *map(_number, values)]
        for name, values in zip(board.ap.index, board.ap.to_numpy(), strict=True)
    ]
    parts = [
        f"## {escape(board.protocol.suite)} ({escape(board.protocol.id[:8])})",
        f"{describe_protocol(board.protocol)} Where a cell has several runs, it shows the lowest.",
        table(["Rank", "Defense", "Lowest AP", *board.ap.columns], rows, text_columns=2),
    ]
    if board.rank.isna().any():
        parts.append(
            "A defense is ranked once it has met every attack on the board that has no options."
        )
    if board.protocol.data["I1"].drawn:
        parts.append(DRAWN_NOTE)
    return "\n\n".join(parts)


def describe_protocol(protocol: Protocol) -> str:
    threat, scoring, fitting = (
        protocol.settings[part] for part in ("threat", "scoring", "fitting")
    )
    seen, unseen = protocol.data["I0"], protocol.data["I1"]
    effects = [effect for effect in THREATS["physical"] if threat[effect]]
    physical = f" (physical: {', '.join(effects)})" if effects else ""
    return escape(
        f"AP (%) for {threat['target']} at IoU {scoring['match_iou']}, by the "
        f"{_RULES[scoring['ap_rule']]} rule, on {unseen.images} images of {unseen.name}. "
        f"Detector: {protocol.detector} at {scoring['image_size']} px. "
        f"Patches: scale {threat['scale']}{physical}, fitted for {fitting['steps']} steps on "
        f"{seen.images} images of {seen.name}."
    )


def _number(value: float, decimals: int = 1) -> str:
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def escape(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(name.split()))

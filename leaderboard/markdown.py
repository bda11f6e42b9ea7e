"""Boards as markdown."""

import math
import re
from collections.abc import Iterable

from tabulate import tabulate

from benchmark.records import Protocol
from leaderboard.boards import Board
from leaderboard.summary import DRAWN_NOTE

_RULES = {"voc": "VOC all-point", "voc07": "VOC07 11-point", "coco": "COCO 101-point"}
_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#]")


def render_markdown(boards: Iterable[Board]) -> str:
    return "\n\n".join(map(_section, boards)) + "\n"


def _section(board: Board) -> str:
    rows = [
        [
            _number(board.rank[name], 0),
            _text(name),
            _number(board.lowest[name]),
            *map(_number, values),
        ]
        for name, values in zip(board.ap.index, board.ap.to_numpy(), strict=True)
    ]
    headers = ["Rank", "Defense", "Lowest AP", *map(_text, board.ap.columns)]
    align = ["right", "left"] + ["right"] * (len(headers) - 2)
    parts = [
        f"## {_text(board.protocol.suite)} ({_text(board.protocol.id[:8])})",
        _method(board.protocol),
        tabulate(rows, headers, tablefmt="pipe", colalign=align, disable_numparse=True),
    ]
    if board.rank.isna().any():
        parts.append("A defense is ranked once it has met every attack on the board.")
    if board.protocol.data["I1"].drawn:
        parts.append(DRAWN_NOTE)
    return "\n\n".join(parts)


def _method(protocol: Protocol) -> str:
    threat, scoring, fitting = (
        protocol.settings[part] for part in ("threat", "scoring", "fitting")
    )
    seen, unseen = protocol.data["I0"], protocol.data["I1"]
    return _text(
        f"AP (%) for {threat['target']} at IoU {scoring['match_iou']}, by the "
        f"{_RULES[scoring['ap_rule']]} rule, on {unseen.images} images of {unseen.name}. "
        f"Detector: {protocol.detector} at {scoring['image_size']} px. "
        f"Patches: scale {threat['scale']}, fitted for {fitting['steps']} steps on "
        f"{seen.images} images of {seen.name}. Where a cell has several runs, it shows the lowest."
    )


def _number(value: float, decimals: int = 1) -> str:
    return "-" if math.isnan(value) else f"{value:.{decimals}f}"


def _text(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(name.split()))

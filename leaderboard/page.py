"""Boards as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Iterable, Sequence
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from patchbench.benchmark.data.boxes import SIZES
from patchbench.benchmark.data.files import ImageFile
from patchbench.leaderboard.boards import Board, Row
from patchbench.leaderboard.comparison import interval
from patchbench.leaderboard.plots import draw_ranking
from patchbench.leaderboard.seeds import seeds_section
from patchbench.leaderboard.tables import (
    Table,
    board_section,
    board_title,
    lowest_text,
    notes_on,
    number,
    rank_text,
    span,
)

_SHOWN = "whitebox", "adaptive"
_PATCH_SIDE = 128
_FILES = "patch-far.png", "patch-middle.png", "patch.png"


def render_html(boards: Iterable[Board], seeds: bool = False) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages = [
        {
            "title": f"{board_title(board)}, protocol {board.protocol.number}",
            "section": board_section(board),
            "means": seeds_section(board).parts[1:] if seeds else [],
            "rows": [_row(row, board) for row in board.rows],
            "intervals": [_intervals(row, board) for row in board.rows],
            "plot": _plot(board, seeds),
        }
        for board in boards
    ]
    template = environment.get_template("page.html.jinja")
    return template.render(boards=pages, is_table=lambda part: isinstance(part, Table)) + "\n"


def _row(row: Row, board: Board) -> dict[str, object]:
    """What the ranking shows of a row, and what it opens to show."""
    own = max(record.description for record in row.records)
    shown = row.strongest or row.clean
    return {
        "rank": rank_text(row),
        "name": row.name,
        "description": own or " ".join(entry.summary for entry in row.entries),
        "papers": [entry.paper for entry in row.entries if entry.paper],
        "lowest": lowest_text(row),
        "interval": span(interval(row.resampled)),
        "clean": number(row.clean.clean_ap),
        "notes": notes_on(row, board),
        "patches": _patches(row, board),
        "attack": board.headings[shown.attack],
        "curves": {
            kind: [_points(getattr(shown, name)) for name in (f"clean_{kind}", kind)]
            for kind in ("precision", "miss_rate")
            if shown.precision
        },
    }


def _points(percentages: Sequence[float]) -> str:
    """At even steps across an SVG square of 100."""
    last = len(percentages) - 1
    return " ".join(f"{100 * i / last:.3g},{100 - y:.3g}" for i, y in enumerate(percentages))


def _intervals(row: Row, board: Board) -> dict[str, str]:
    """By the header of the column that each belongs under."""
    runs = {name: r.resampled for name, r in row.attacks.items() if name in board.required}
    runs["clean"] = row.clean.clean_resampled
    return {name: span(interval(run)) for name, run in runs.items()}


def _plot(board: Board, seeds: bool) -> str:
    file = io.BytesIO()
    draw_ranking(board, seeds).savefig(file, format="png", dpi=150, metadata={"Software": None})
    return _data_address(file)


def _patches(row: Row, board: Board) -> list[dict[str, str]]:
    shown = []
    for attack, record in sorted(row.attacks.items()):
        if not (record.file and (attack in _SHOWN or record is row.strongest)):
            continue
        files = [record.file.with_name(name) for name in _FILES]
        for size, path in zip(SIZES, files, strict=True):
            if path.is_file():
                picture, file = ImageFile(path).open(alpha=True), io.BytesIO()
                picture.thumbnail((_PATCH_SIDE, _PATCH_SIDE), Image.Resampling.LANCZOS)
                picture.save(file, "PNG")
                name = board.headings[attack] + f", {size}" * files[0].is_file()
                caption = f"{name}: {number(record.ap)}"
                shown.append({"caption": caption, "address": _data_address(file)})
    return shown


def _data_address(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"

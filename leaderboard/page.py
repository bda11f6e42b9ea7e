"""Boards as one HTML page that needs no other file."""

import base64
import io
from collections.abc import Iterable
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from patchbench.benchmark.data.boxes import SIZES
from patchbench.benchmark.data.files import ImageFile
from patchbench.leaderboard.boards import Board, Row
from patchbench.leaderboard.comparison import interval
from patchbench.leaderboard.plots import draw_tradeoff
from patchbench.leaderboard.tables import Table, board_section, number, span

_SHOWN = "whitebox", "adaptive"
_PATCH_SIDE = 128
_FILES = "patch-far.png", "patch-middle.png", "patch.png"


def render_html(boards: Iterable[Board]) -> str:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages = [
        {
            "section": board_section(board),
            "intervals": [_intervals(row, board) for row in board.rows],
            "plot": _plot(board),
            "patches": [patch for row in board.rows for patch in _patches(row)],
        }
        for board in boards
    ]
    template = environment.get_template("page.html.jinja")
    return template.render(boards=pages, is_table=lambda part: isinstance(part, Table)) + "\n"


def _intervals(row: Row, board: Board) -> dict[str, str]:
    """By the header of the column that each belongs under."""
    runs = {name: r.resampled for name, r in row.attacks.items() if name in board.required}
    runs["clean"] = row.clean.clean_resampled
    return {name: span(interval(run)) for name, run in runs.items()}


def _plot(board: Board) -> str:
    file = io.BytesIO()
    draw_tradeoff(board).savefig(file, format="png", dpi=130, metadata={"Software": None})
    return _data_address(file)


def _patches(row: Row) -> list[dict[str, str]]:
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
                caption = f"{attack}{f', {size}' * files[0].is_file()}: {number(record.ap)}"
                shown.append(
                    {"defense": row.name, "caption": caption, "address": _data_address(file)}
                )
    return shown


def _data_address(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"

"""Sections as markdown."""

import re
from collections.abc import Iterable, Sequence

from tabulate import tabulate

from leaderboard.tables import Section, Table

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#]")


def render_markdown(sections: Iterable[Section]) -> str:
    return "\n\n".join(map(_section, sections)) + "\n"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Every cell is taken as plain text. Those after the `text_columns` are aligned right."""
    align = ["left"] * text_columns + ["right"] * (len(headers) - text_columns)
    cells = [list(map(escape, row)) for row in rows]
    return tabulate(
        cells, list(map(escape, headers)), tablefmt="pipe", colalign=align, disable_numparse=True
    )


def escape(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(name.split()))


def _section(section: Section) -> str:
    parts = (
        table(part.headers, part.rows, part.text_columns)
        if isinstance(part, Table)
        else escape(part)
        for part in section.parts
    )
    return "\n\n".join([f"## {escape(section.title)}", *parts])

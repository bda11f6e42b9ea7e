"""Sections as markdown."""

import re
from collections.abc import Iterable, Sequence

from patchbench.leaderboard.tables import Section, Table

_MARKUP = re.compile(r"[\\`*_\[\]<>|&~$!#]")


def render_markdown(sections: Iterable[Section]) -> str:
    return "\n\n".join(map(_section, sections)) + "\n"


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    """Every cell is taken as plain text. Those after the `text_columns` are aligned right."""
    return Table(headers, list(rows), text_columns).text("pipe", escape)


def escape(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", " ".join(name.split()))


def _section(section: Section) -> str:
    parts = (p.text("pipe", escape) if isinstance(p, Table) else escape(p) for p in section.parts)
    return "\n\n".join([f"## {escape(section.title)}", *parts])

"""Sections as LaTeX floats. They need the booktabs and graphicx packages."""

from collections.abc import Iterable

from patchbench.leaderboard.tables import Section, Table

_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}"
_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "≤": r"$\leq$",
        # At the start of a row, these would be read as a part of the line break before it.
        "[": "{[}",
        "*": "{*}",
    }
)


def render_latex(sections: Iterable[Section]) -> str:
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}", *map(_float, sections)]) + "\n"


def _float(section: Section) -> str:
    caption, *rest = section.parts
    body = (
        _tabular(part) if isinstance(part, Table) else rf"{{\footnotesize {_escape(part)}\par}}"
        for part in rest
    )
    head = rf"\caption{{{_escape(f'{section.title}. {caption}')}}}"
    return "\n".join([r"\begin{table*}", head, "\n\\smallskip\n".join(body), r"\end{table*}"])


def _tabular(table: Table) -> str:
    header, *rows = (" & ".join(map(_escape, row)) + r" \\" for row in (table.headers, *table.rows))
    columns = "l" * table.text_columns + "r" * (len(table.headers) - table.text_columns)
    start = rf"\noindent{_SHRINK_TO_FIT}{{\begin{{tabular}}{{{columns}}}"
    return "\n".join(
        [start, r"\toprule", header, r"\midrule", *rows, r"\bottomrule", r"\end{tabular}}\par"]
    )


def _escape(text: str) -> str:
    return " ".join(text.split()).translate(_ESCAPES)

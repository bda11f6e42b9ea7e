"""Put the head of the published board in the README. `make boards` runs this."""

import re
import sys
from pathlib import Path

from patchbench.leaderboard import markdown
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.comparison import published
from patchbench.leaderboard.tables import lowest_text, number, rank_text

_HEADERS = "Rank", "Defense", "AP, clean", "AP, attacked", "Found, clean", "Found, attacked"
_ROWS = 8
_TABLE = re.compile(r"^\| Rank .*\n(\|.*\n)+", re.MULTILINE)


def head() -> str:
    """The best rows, and the undefended detector's."""
    rows = build_boards(published("inria-*"))[0].rows
    lines = [
        [
            rank_text(row),
            row.name,
            number(row.clean.clean_ap),
            lowest_text(row),
            number(row.recalls["clean_recall_at_fppi"]),
            number(row.recalls["recall_at_fppi"]),
        ]
        for place, row in enumerate(rows)
        if place < _ROWS or row.is_called("none")
    ]
    return markdown.table(_HEADERS, lines, text_columns=2) + "\n"


if __name__ == "__main__":
    readme = Path(sys.argv[1])
    readme.write_text(_TABLE.sub(lambda _: head(), readme.read_text("utf-8"), count=1), "utf-8")

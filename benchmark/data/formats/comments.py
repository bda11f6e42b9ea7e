"""Comments in files of numbers."""

import re


def uncommented(line: str) -> str:
    """A spreadsheet's `#REF!`, or a colour in hex, must not pass for a comment and be dropped."""
    before, mark, after = line.partition("#")
    if after[:1].strip() and not re.search(r"\w", before):
        raise ValueError(
            f"{mark}{after.split()[0]} is not a number. To write a comment, put a space after the #"
        )
    return before

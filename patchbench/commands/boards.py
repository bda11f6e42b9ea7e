"""The command that ranks results."""

from pathlib import Path

import click

from patchbench.benchmark.core.errors import UserError
from patchbench.commands import options

_FORMATS = {".md": "markdown", ".html": "html", ".csv": "csv", ".tex": "latex"}
_SUFFIXES = _FORMATS | {".htm": "html"} | dict.fromkeys(("", ".txt", ".markdown"), "markdown")


@click.command()
@click.argument("folders", nargs=-1, type=options.EXISTING, metavar="[DIR]...")
@click.option(
    "--format",
    "format_",
    type=click.Choice(list(_FORMATS.values())),
    help="[default: by the suffix of --out, or markdown]",
)
@click.option(
    "--published/--no-published",
    default=None,
    help="Show all the published boards, or no published row.  [default: the rows that compare]",
)
@click.option("--out", type=options.FILE, help="A file to write to, in place of stdout.")
def leaderboard(
    folders: tuple[Path, ...], format_: str | None, published: bool | None, out: Path | None
) -> None:
    """Rank the results under each DIR (by default ./results) among the published ones."""
    from patchbench.benchmark.core.store import write_atomically
    from patchbench.leaderboard.formats import gather, render

    format_ = format_ or _SUFFIXES.get(out.suffix.lower() if out else "")
    if format_ is None:
        raise UserError(f"--out {out}: end its name in {', '.join(_FORMATS)}, or give --format.")
    content = render(gather(folders, published), format_).encode()
    write_atomically(out, content) if out else click.echo(content, nl=False)

"""Commands that read results: tables, figures and comparisons."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchbench.benchmark.config.specs import BETWEEN_SPECS
from patchbench.benchmark.core.errors import UserError
from patchbench.commands import options

if TYPE_CHECKING:
    from patchbench.leaderboard.boards import Board

_FORMATS = {".md": "markdown", ".html": "html", ".csv": "csv", ".tex": "latex"}
_SUFFIXES = _FORMATS | {".htm": "html"} | dict.fromkeys(("", ".txt", ".markdown"), "markdown")

_folders = click.argument("folders", nargs=-1, type=options.EXISTING, metavar="[DIR]...")
_board = click.option(
    "--board", metavar="TEXT", help="A part of one board's title, such as its id."
)
_of_rows = options.together(
    _folders,
    click.option(
        "--published/--no-published",
        default=None,
        help="Show all published boards, or no published row.  [default: the rows that compare]",
    ),
    click.option(
        "--defense",
        multiple=True,
        metavar="NAME",
        help="Only these rows. Repeat it, or give a list.",
    ),
    click.option(
        "--name",
        "labels",
        type=(str, str),
        multiple=True,
        metavar="SPEC TEXT",
        help="Show a defense under this name.",
    ),
    _board,
    click.option("--seeds", is_flag=True, help="Give the mean and the deviation over seeds."),
)


def _boards(
    folders: tuple[Path, ...],
    published: bool | None,
    defense: tuple[str, ...],
    labels: tuple[tuple[str, str], ...],
) -> list["Board"]:
    from patchbench.leaderboard.formats import chosen_boards, gather

    only = [name.strip() for names in defense for name in BETWEEN_SPECS.split(names)]
    return chosen_boards(gather(folders, published), dict(labels), only)


@click.command()
@_of_rows
@click.option(
    "--format",
    "format_",
    type=click.Choice(list(_FORMATS.values())),
    help="[default: by the suffix of --out, or markdown]",
)
@click.option("--out", type=options.FILE, help="A file to write to, in place of stdout.")
def leaderboard(
    board: str | None, seeds: bool, format_: str | None, out: Path | None, **rows: Any
) -> None:
    """Rank the results under each DIR (by default ./results) among the published ones."""
    from patchbench.benchmark.core.store import write_atomically
    from patchbench.leaderboard.formats import one_board, render_boards

    format_ = format_ or _SUFFIXES.get(out.suffix.lower() if out else "")
    if format_ is None:
        raise UserError(f"--out {out}: end its name in {', '.join(_FORMATS)}, or give --format.")
    boards = _boards(**rows)
    content = render_boards(
        [one_board(boards, board)] if board else boards, format_, seeds
    ).encode()
    write_atomically(out, content) if out else click.echo(content, nl=False)


@click.command()
@click.argument("kind", type=click.Choice(["ranking", "pr", "miss-rate", "sweep"]))
@_of_rows
@click.option("--out", type=options.FILE, help="A .pdf, .svg or .png file.  [default: KIND.pdf]")
def plot(kind: str, board: str | None, seeds: bool, out: Path | None, **rows: Any) -> None:
    """Draw a figure from the results under each DIR (by default ./results)."""
    from patchbench.leaderboard import plots
    from patchbench.leaderboard.formats import one_board
    from patchbench.leaderboard.sweep import labelled_series

    boards = _boards(**rows)
    if kind == "sweep":
        figure = plots.draw_sweep(labelled_series(boards))
    elif kind == "ranking":
        figure = plots.draw_ranking(one_board(boards, board), seeds)
    else:
        curve: plots.Curve = "precision" if kind == "pr" else "miss_rate"
        figure = plots.draw_curves(one_board(boards, board), curve, seeds)
    plots.save_figure(figure, out := out or Path(f"{kind}.pdf"))
    click.echo(f"Wrote {out}")


@click.command()
@click.argument("a")
@click.argument("b")
@_folders
@_board
@options.json_flag
def compare(a: str, b: str, folders: tuple[Path, ...], board: str | None, as_json: bool) -> None:
    """Say whether defense A keeps more AP than B, from the results under each DIR (by default
    ./results) and the published ones."""
    from patchbench.leaderboard import versus
    from patchbench.leaderboard.formats import one_board, own_boards_first

    result = versus.compare(
        one_board(versus.boards_with(own_boards_first(folders), a, b), board), a, b
    )
    options.echo_json(result.model_dump(mode="json")) if as_json else click.echo(result.text())

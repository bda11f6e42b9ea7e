"""The command line: parse, call, print. Imports are lazy, so that `--help` is instant."""

from typing import Any

import click

from patchbench.attacks import ATTACKS
from patchbench.benchmark import __version__
from patchbench.benchmark.config.catalogue import DETECTORS, DOWNLOADS, SUITES
from patchbench.benchmark.core.errors import explain
from patchbench.commands import boards, cache, data, grids, models
from patchbench.defenses import DEFENSES


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            raise click.ClickException(explain(error)) from error


@click.group(
    cls=_Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="patchbench")
def main() -> None:
    """Benchmark defenses against adversarial patches that hide people from detectors."""


@main.command("list")
def list_names() -> None:
    """List what can be named."""
    registries = DEFENSES, ATTACKS, DETECTORS
    sections = {
        "Suites": SUITES,
        **{f"{r.kind.title()}s": {n: e.help for n, e in r.entries.items()} for r in registries},
        "Downloads": {name: download.help for name, download in DOWNLOADS.items()},
    }
    page = click.HelpFormatter(max_width=110)
    for title, lines in sections.items():
        with page.section(title):
            page.write_dl(list(lines.items()))
    click.echo(page.getvalue(), nl=False)


for _command in (
    *(grids.run, grids.verify, grids.sweep, grids.matrix, grids.reproduce, grids.show),
    *(boards.leaderboard, boards.plot, boards.compare),
    *(models.check, models.train, models.score, models.detect, models.export),
    *(data.data, cache.cache),
):
    main.add_command(_command)

"""Commands that show and prune the store."""

from pathlib import Path

import click

from patchbench.commands import options


@click.group(invoke_without_command=True)
@options.cache
@click.pass_context
def cache(context: click.Context, cache: Path) -> None:
    """Show what the store holds."""
    from patchbench.benchmark.core.housekeeping import inventory
    from patchbench.experiments.summary import summarise_store

    context.obj = cache
    if context.invoked_subcommand is None:
        click.echo(f"{cache}\n\n{summarise_store(inventory(cache))}")


@cache.command()
@click.option(
    "--unused-for",
    "days",
    type=click.FloatRange(0),
    required=True,
    metavar="DAYS",
    help="0 deletes all.",
)
@click.option("--kind", multiple=True, help="Only this kind, as `cache` lists them.")
@click.option("--cache", type=options.FOLDER, help="The store, if it was not named before `prune`.")
@click.pass_obj
def prune(named: Path, days: float, kind: tuple[str, ...], cache: Path | None) -> None:
    """Delete stored work. Results are kept, and so is everything while a command is running."""
    from patchbench.benchmark.core import housekeeping
    from patchbench.experiments.summary import summarise_store

    click.echo(f"Deleted:\n\n{summarise_store(housekeeping.prune(cache or named, days, kind))}")

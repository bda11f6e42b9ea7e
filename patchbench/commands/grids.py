"""Commands that run attacks against defenses."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchbench.attacks import ATTACKS
from patchbench.benchmark.core.errors import UserError
from patchbench.commands import options
from patchbench.defenses import DEFENSES

if TYPE_CHECKING:
    from patchbench.benchmark.run.job import Cell


def _cells(defense: tuple[str, ...], attack: tuple[str, ...]) -> list["Cell"]:
    defenses, attacks = DEFENSES.select(defense), ATTACKS.select(attack)
    from patchbench.benchmark.run.grid import every_pair

    return every_pair(defenses, attacks)


@click.command()
@options.of_grid
@click.option("--scale", type=options.SCALE, help="The patch's side, over the box's diagonal.")
@options.of_run
@click.option("--dry-run", is_flag=True, help="List the steps, which are cached, and the time.")
@options.json_flag
def run(
    defense: tuple[str, ...],
    attack: tuple[str, ...],
    out: Path,
    dry_run: bool,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Run every defense against every attack."""
    cells, jobs = _cells(defense, attack), options.make_jobs(not dry_run, **chosen)
    from patchbench.experiments.running import run_seeds, seed_name
    from patchbench.experiments.summary import summarise_forecast, summarise_run

    if dry_run:
        from patchbench.benchmark.run.forecast import forecast

        steps = [
            replace(step, step=step.step + f", seed {seed_name(*job.seeds[:2])}" * (len(jobs) > 1))
            for job in jobs
            for step in forecast(job, cells, out)
        ]
        options.echo_json(list(map(vars, steps))) if as_json else click.echo(
            summarise_forecast(steps)
        )
        return
    report = run_seeds(jobs, cells, out)
    if as_json:
        options.echo_json(report.rows())
    click.echo(summarise_run(report))
    report.raise_problems()


@click.command()
@options.of_grid
@click.option("--scale", type=options.SCALE, help="The patch's side, over the box's diagonal.")
@options.of_run
@click.option("--format", "format_", type=click.Choice(["png", "pdf", "svg"]), default="png")
def show(
    defense: tuple[str, ...], attack: tuple[str, ...], out: Path, format_: str, **chosen: Any
) -> None:
    """Draw what happened in each cell, running it first if need be."""
    cells, job = _cells(defense, attack), options.make_job(**chosen)
    from patchbench.experiments.running import run_cells
    from patchbench.experiments.showing import draw_cells
    from patchbench.experiments.summary import summarise_run

    report = run_cells(replace(job, keep=False), cells, out)  # Drawing needs the store's work.
    click.echo(summarise_run(report) + "\n")
    for path in draw_cells(job, cells, report.results, format_):
        click.echo(f"Drew {path}")
    report.raise_problems()


@click.command()
@click.option("--defense", multiple=True, default=["all"], metavar="SPEC", help=options.MANY)
@options.of_run
@options.json_flag
def verify(defense: tuple[str, ...], out: Path, as_json: bool, **chosen: Any) -> None:
    """Score the published patches again, on your copy of the data."""
    from patchbench.experiments import verification

    chosen["protocol"] = chosen["protocol"] or verification.newest_protocol(chosen["suite"])
    defenses, job = DEFENSES.select(defense), options.make_job(**chosen)
    report, table = verification.verify(job, defenses, out)
    if as_json:
        options.echo_json(report.rows())
    click.echo(f"{table.text()}\n\n`patchbench leaderboard {out}` shows these with your own runs.")
    report.raise_problems()


@click.command()
@options.of_grid
@click.option(
    "--scale",
    "scales",
    multiple=True,
    type=options.SCALE,
    default=[0.1, 0.15, 0.2, 0.25, 0.3],
    help="Repeat it for each size.",
)
@options.of_run
def sweep(
    defense: tuple[str, ...],
    attack: tuple[str, ...],
    scales: tuple[float, ...],
    out: Path,
    **chosen: Any,
) -> None:
    """Tabulate and plot AP against the size of the patch."""
    cells, job = _cells(defense, attack), options.make_job(**chosen)
    from patchbench.experiments.series import sweep

    table, problems = sweep(job, cells, scales, out)
    if table:
        click.echo(f"{table}\nWrote {out / 'sweep.md'} and {out / 'sweep.png'}")
    if problems:
        raise UserError("\n".join(problems))


@click.command()
@click.argument("detectors", nargs=-1, required=True, metavar="DETECTOR...")
@click.option("--attack", default="adaptive", metavar="SPEC", help="What fits each patch.")
@options.of_run
def matrix(detectors: tuple[str, ...], attack: str, out: Path, **chosen: Any) -> None:
    """Fit a patch on each detector, and score it on all of them."""
    spec, job = ATTACKS.parse(attack), options.make_job(**chosen)
    from patchbench.experiments.series import transfer_matrix

    click.echo(f"{transfer_matrix(job, detectors, spec, out)}\nWrote {out / 'matrix.md'}")


@click.command()
@options.of_run
@click.option("--rounds", type=click.IntRange(0, 20), help="Rounds of adversarial training.")
@click.option(
    "--photos/--no-photos", default=True, help="Whether the report shows the dataset's images."
)
def reproduce(out: Path, photos: bool, **chosen: Any) -> None:
    """Run the Ad-YOLO paper's pipeline, and report on its claims."""
    chosen["protocol"] = chosen["protocol"] or 1
    job = options.make_job(**chosen)
    from patchbench.experiments import reproduction

    click.echo(reproduction.reproduce(job, out, photos))

"""The options that commands share, and what is made from them."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from patchbench.benchmark.config.catalogue import DEFAULT_DATA_ROOT, DEFAULT_STORE
from patchbench.benchmark.core.limits import STEPS

if TYPE_CHECKING:
    from patchbench.benchmark.run.job import Job
    from patchbench.benchmark.run.workbench import Workbench

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

FOLDER = click.Path(file_okay=False, path_type=Path)
FILE = click.Path(dir_okay=False, path_type=Path)
EXISTING = click.Path(exists=True, path_type=Path)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_STEPS = click.IntRange(1, STEPS)
_SEED = click.IntRange(0, 2**32)
SCALE = click.FloatRange(0, 1, min_open=True)
MANY = "Repeat it, give a comma list, or `all`."


def together(*options: Decorator) -> Decorator:
    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _reserve_stdout(context: click.Context, _: object, as_json: bool) -> bool:
    """Plugins and libraries print too. All but the JSON goes to stderr."""
    if as_json:
        context.meta["stdout"] = sys.stdout
        context.with_resource(redirect_stdout(sys.stderr))
    return as_json


json_flag = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON and nothing else."
)
threshold = click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.5,
    help="The score at which a box counts as found.",
)
data_root = click.option(
    "--data-root",
    type=FOLDER,
    envvar="PATCHBENCH_DATA",
    default=DEFAULT_DATA_ROOT,
    show_envvar=True,
    help="The folder that holds INRIAPerson, PennFudanPed and VOCdevkit.",
)
cache = click.option(
    "--cache",
    type=FOLDER,
    envvar="PATCHBENCH_CACHE",
    default=DEFAULT_STORE,
    show_envvar=True,
    help="The store of finished work.",
)
of_model = together(
    click.option(
        "--suite", default="sample", metavar="NAME|FILE.toml", help="The protocol and the data."
    ),
    click.option("--detector", metavar="SPEC", help="In place of the suite's detector."),
    click.option("--device", default="auto", help="cpu, cuda or cuda:N."),
    data_root,
    cache,
)
of_job = together(
    of_model,
    click.option(
        "--protocol",
        type=click.IntRange(1, 2),
        help="In place of the suite's. 1 is the paper's, and 2 is the one that ranks.",
    ),
    click.option(
        "--threat",
        type=click.Choice(["digital", "physical", "moved"]),
        default="digital",
        help="physical adds perspective, blur, lighting, printable colours and JPEG. "
        "moved puts the patch anywhere on the person.",
    ),
    click.option("--steps", type=_STEPS, help="Steps of fitting for each patch."),
    click.option("--train-steps", type=_STEPS, help="Steps of training for each model."),
    click.option(
        "--limit", type=click.IntRange(min=1), help="Use at most this many images of each dataset."
    ),
    click.option(
        "--held-out", is_flag=True, help="Test on a part of I0, to choose settings without I1."
    ),
    click.option(
        "--retrain", is_flag=True, help="Build M0, the defenses and Inria-Patch from the data."
    ),
    click.option(
        "--seed",
        type=_SEED,
        multiple=True,
        default=[0],
        help="Decides everything random. `run` takes several.",
    ),
)


of_grid = together(
    click.option("--defense", multiple=True, required=True, metavar="SPEC", help=MANY),
    click.option(
        "--attack",
        multiple=True,
        required=True,
        metavar="SPEC",
        help=f"{MANY} `standard` is what a ranking needs.",
    ),
)
attack_seed = click.option(
    "--attack-seed",
    type=_SEED,
    multiple=True,
    help="Attack the same model again, with this in place of --seed.",
)
of_run = together(
    of_job,
    attack_seed,
    click.option(
        "--ray", metavar="local|ADDRESS", help="Run the steps side by side, as Ray tasks."
    ),
    click.option("--out", type=FOLDER, default="results", help="Where records and pictures go."),
    click.option(
        "--keep",
        is_flag=True,
        help="Skip the cells that --out has, even if their code has changed since.",
    ),
)


def make_jobs(writes: bool = True, **chosen: Any) -> list["Job"]:
    from patchbench.experiments import running

    jobs = running.make_jobs(**chosen)
    if writes:
        click.get_current_context().with_resource(jobs[0].store.in_use())
    return jobs


def make_job(writes: bool = True, **chosen: Any) -> "Job":
    job, *more = make_jobs(writes, **chosen)
    if more:
        raise click.UsageError("Give one seed. Only `run` takes several.")
    return job


def make_workbench(**chosen: Any) -> "Workbench":
    job = make_job(**chosen)
    from patchbench.benchmark.run.workbench import Workbench

    return Workbench(job)


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1), click.get_current_context().meta["stdout"])

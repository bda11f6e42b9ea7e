"""The command line: parse, call, print. Imports are lazy, so that `--help` is instant."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from platformdirs import user_cache_path

from attacks import ATTACKS
from benchmark import __version__
from benchmark.catalogue import DETECTORS, DOWNLOADS, SUITES
from benchmark.errors import UserError
from defenses import DEFENSES

if TYPE_CHECKING:
    from benchmark.job import Job

_CACHE = user_cache_path("patchbench")
_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_EXISTING = click.Path(exists=True, path_type=Path)

_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
_data_root_option = click.option(
    "--data-root",
    type=_FOLDER,
    envvar="PATCHBENCH_DATA",
    default=_CACHE / "data",
    show_envvar=True,
    help="The folder that holds INRIAPerson, PennFudanPed and VOCdevkit.",
)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (UserError, OSError, FloatingPointError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="patchbench")
def main() -> None:
    """Benchmark defenses against adversarial patches that hide people from detectors."""


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    options = [
        click.option(
            "--suite", default="sample", metavar="NAME|FILE.toml", help="The protocol and the data."
        ),
        click.option("--detector", metavar="SPEC", help="In place of the suite's detector."),
        click.option(
            "--steps",
            type=click.IntRange(1, 10**7),
            help="In place of the suite's steps of patch fitting.",
        ),
        click.option(
            "--limit",
            type=click.IntRange(min=1),
            help="Use at most this many images of each dataset.",
        ),
        click.option(
            "--held-out", is_flag=True, help="Test on a part of I0, to choose settings without I1."
        ),
        click.option(
            "--seed", type=click.IntRange(0, 2**32), default=0, help="Decides everything random."
        ),
        click.option("--device", default="auto", help="cpu, cuda or cuda:N."),
        _data_root_option,
        click.option(
            "--cache",
            type=_FOLDER,
            envvar="PATCHBENCH_CACHE",
            default=_CACHE / "store",
            show_envvar=True,
            help="The store of finished work.",
        ),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def _job(
    suite: str, data_root: Path, cache: Path, device: str, seed: int, **overrides: Any
) -> "Job":
    from benchmark.job import Job
    from benchmark.store import Store
    from benchmark.suite import load_suite

    resolved = load_suite(suite).overridden(**overrides)
    return Job(resolved, DEFENSES, ATTACKS, data_root, Store(cache), device, seed)


@main.command()
@click.option(
    "--defense",
    multiple=True,
    required=True,
    metavar="SPEC",
    help="Repeat it, give a comma list, or `all`.",
)
@click.option(
    "--attack",
    multiple=True,
    required=True,
    metavar="SPEC",
    help="Repeat it, give a comma list, or `all`.",
)
@_job_options
@click.option("--out", type=_FOLDER, default="results", help="Where records and pictures go.")
@_json_option
def run(
    defense: tuple[str, ...], attack: tuple[str, ...], out: Path, as_json: bool, **options: Any
) -> None:
    """Run every defense against every attack."""
    defenses, attacks = DEFENSES.select(defense), ATTACKS.select(attack)
    job = _job(**options)
    from benchmark.grid import run_grid
    from leaderboard.summary import summarise_run

    results = run_grid(job, defenses, attacks, out)
    if as_json:
        _echo_json([row for result in results for row in result.rows()])
    click.echo(summarise_run(job.suite, results), err=as_json)
    if problems := [result.problem for result in results if result.problem]:
        raise click.ClickException("\n".join(problems))


@main.command()
@click.argument("folders", nargs=-1, type=_EXISTING, metavar="[DIR]...")
@click.option("--format", type=click.Choice(["markdown"]), default="markdown", expose_value=False)
@click.option(
    "--out", type=click.File("w", "utf-8", atomic=True), default="-", help="A file to write to."
)
def leaderboard(folders: tuple[Path, ...], out: Any) -> None:
    """Rank the results under each DIR (by default ./results)."""
    from benchmark.records import read_records
    from leaderboard.boards import build_boards
    from leaderboard.markdown import render_markdown

    text = render_markdown(build_boards(read_records(folders or [Path("results")])))
    out.write(text)


@main.command()
@click.option(
    "--defense", metavar="SPEC", help="Save this defense's model, and not a new base detector."
)
@_job_options
@click.option("--out", type=_FILE, required=True, help="The safetensors file to write.")
def train(defense: str | None, out: Path, **options: Any) -> None:
    """Train a detector, and save it with its recipe and scores."""
    spec, job = DEFENSES.parse(defense) if defense else None, _job(**options)
    from benchmark.release import train_and_save
    from leaderboard.summary import percent

    for name, ap in train_and_save(job, spec, out).scores.items():
        click.echo(f"{name}: {percent(ap)}")
    click.echo(f"Saved. Use it with --detector yolov2:weights={out}")


@main.command()
@click.option(
    "--data", type=_EXISTING, required=True, help="A dataset's folder, or a COCO JSON file."
)
@click.option("--detections", type=_EXISTING, required=True, help="A COCO results file.")
@click.option(
    "--ap-rule",
    type=click.Choice(["voc", "voc07", "coco"]),
    default="voc",
    help="voc is all-point.",
)
@click.option("--class", "label", default="person", help="The class whose AP is the headline.")
@click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.5,
    help="The score for recall and false positives.",
)
@_json_option
def score(data: Path, detections: Path, label: str, as_json: bool, **rules: Any) -> None:
    """Score a file of detections against a dataset's labels."""
    from benchmark.score_files import score_files
    from leaderboard.summary import summarise_scores

    report = score_files(data, detections, label, **rules)
    click.echo(report.model_dump_json(indent=1) if as_json else summarise_scores(report))


@main.group()
def data() -> None:
    """Download and check datasets."""


@data.command()
@click.argument("name", type=click.Choice(list(DOWNLOADS)))
@click.option(
    "--mirror", metavar="URL", help="A folder that serves the same archives. Checksums still apply."
)
@_data_root_option
def fetch(name: str, mirror: str | None, data_root: Path) -> None:
    """Download a dataset into the data root."""
    from benchmark.data import fetch

    click.echo(f"{name} is at {fetch.fetch(DOWNLOADS[name], data_root, mirror)}")


@data.command()
@click.argument("path", type=_EXISTING)
@_json_option
def inspect(path: Path, as_json: bool) -> None:
    """Show what patchbench reads from a dataset."""
    from benchmark.data.sources import read_path
    from leaderboard.summary import summarise_dataset

    dataset = read_path(path)
    if as_json:
        _echo_json(dataset.as_json())
    else:
        click.echo(summarise_dataset(dataset))


@main.command("list")
def list_names() -> None:
    """List what can be named."""
    sections = {
        "Suites": SUITES,
        **{
            f"{r.kind.title()}s": {n: e.help for n, e in r.entries.items()}
            for r in (DEFENSES, ATTACKS, DETECTORS)
        },
        "Downloads": {name: download.help for name, download in DOWNLOADS.items()},
    }
    page = click.HelpFormatter(max_width=110)
    for title, lines in sections.items():
        with page.section(title):
            page.write_dl(list(lines.items()))
    click.echo(page.getvalue(), nl=False)


def _echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1))


if __name__ == "__main__":
    main()

"""The command line: parse, call, print. Imports are lazy, so that `--help` is instant."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from attacks import ATTACKS
from benchmark import __version__
from benchmark.catalogue import DEFAULT_DATA_ROOT, DEFAULT_STORE, DETECTORS, DOWNLOADS, SUITES
from benchmark.errors import UserError, blaming, explain
from defenses import DEFENSES

if TYPE_CHECKING:
    from benchmark.job import Cell, Job
    from benchmark.workbench import Workbench

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_FOLDER = click.Path(file_okay=False, path_type=Path)
_FILE = click.Path(dir_okay=False, path_type=Path)
_EXISTING = click.Path(exists=True, path_type=Path)
_EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_STEPS = click.IntRange(1, 10**6)
_SCALE = click.FloatRange(0, 1, min_open=True)
_FORMATS = {".md": "markdown", ".html": "html", ".csv": "csv", ".tex": "latex"}
_SUFFIXES = _FORMATS | {".htm": "html"} | dict.fromkeys(("", ".txt", ".markdown"), "markdown")
_MANY = "Repeat it, give a comma list, or `all`."


def _together(*options: Decorator) -> Decorator:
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


_json_option = click.option(
    "--json", "as_json", is_flag=True, callback=_reserve_stdout, help="Print JSON and nothing else."
)
_threshold_option = click.option(
    "--threshold",
    type=click.FloatRange(0, 1),
    default=0.5,
    help="The score at which a box counts as found.",
)
_data_root_option = click.option(
    "--data-root",
    type=_FOLDER,
    envvar="PATCHBENCH_DATA",
    default=DEFAULT_DATA_ROOT,
    show_envvar=True,
    help="The folder that holds INRIAPerson, PennFudanPed and VOCdevkit.",
)
_cache_option = click.option(
    "--cache",
    type=_FOLDER,
    envvar="PATCHBENCH_CACHE",
    default=DEFAULT_STORE,
    show_envvar=True,
    help="The store of finished work.",
)
_model_options = _together(
    click.option(
        "--suite", default="sample", metavar="NAME|FILE.toml", help="The protocol and the data."
    ),
    click.option("--detector", metavar="SPEC", help="In place of the suite's detector."),
    click.option("--device", default="auto", help="cpu, cuda or cuda:N."),
    _data_root_option,
    _cache_option,
)
_job_options = _together(
    _model_options,
    click.option(
        "--threat",
        type=click.Choice(["digital", "physical"]),
        default="digital",
        help="physical adds perspective, blur, lighting, printable colours and JPEG.",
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
        "--seed", type=click.IntRange(0, 2**32), default=0, help="Decides everything random."
    ),
)


_grid_options = _together(
    click.option("--defense", multiple=True, required=True, metavar="SPEC", help=_MANY),
    click.option(
        "--attack",
        multiple=True,
        required=True,
        metavar="SPEC",
        help=f"{_MANY} `standard` is what a ranking needs.",
    ),
)
_run_options = _together(
    _job_options,
    click.option(
        "--ray", metavar="local|ADDRESS", help="Run the steps side by side, as Ray tasks."
    ),
    click.option("--out", type=_FOLDER, default="results", help="Where records and pictures go."),
)


def _job(writes: bool = True, **options: Any) -> "Job":
    from leaderboard.running import make_job

    job = make_job(**options)
    if writes:
        click.get_current_context().with_resource(job.store.in_use())
    return job


def _cells(defense: tuple[str, ...], attack: tuple[str, ...]) -> list["Cell"]:
    defenses, attacks = DEFENSES.select(defense), ATTACKS.select(attack)
    from benchmark.grid import every_pair

    return every_pair(defenses, attacks)


def _workbench(**options: Any) -> "Workbench":
    job = _job(**options)
    from benchmark.workbench import Workbench

    return Workbench(job)


def _echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=1), click.get_current_context().meta["stdout"])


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


@main.command()
@_grid_options
@click.option("--scale", type=_SCALE, help="The patch's side, over the box's diagonal.")
@_run_options
@click.option("--dry-run", is_flag=True, help="List the steps, which are cached, and the time.")
@_json_option
def run(
    defense: tuple[str, ...],
    attack: tuple[str, ...],
    out: Path,
    dry_run: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Run every defense against every attack."""
    cells, job = _cells(defense, attack), _job(not dry_run, **options)
    from leaderboard.running import run_cells
    from leaderboard.summary import summarise_forecast, summarise_run

    if dry_run:
        from benchmark.forecast import forecast

        steps = forecast(job, cells)
        _echo_json(list(map(vars, steps))) if as_json else click.echo(summarise_forecast(steps))
        return
    report = run_cells(job, cells, out)
    if as_json:
        _echo_json(report.rows())
    click.echo(summarise_run(report))
    report.raise_problems()


@main.command()
@click.argument("folders", nargs=-1, type=_EXISTING, metavar="[DIR]...")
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
@click.option("--out", type=_FILE, help="A file to write to, in place of stdout.")
def leaderboard(
    folders: tuple[Path, ...], format_: str | None, published: bool | None, out: Path | None
) -> None:
    """Rank the results under each DIR (by default ./results) among the published ones."""
    from benchmark.store import write_atomically
    from leaderboard.formats import gather, render

    format_ = format_ or _SUFFIXES.get(out.suffix.lower() if out else "")
    if format_ is None:
        raise UserError(f"--out {out}: end its name in {', '.join(_FORMATS)}, or give --format.")
    content = render(gather(folders, published), format_).encode()
    write_atomically(out, content) if out else click.echo(content, nl=False)


@main.command()
@click.option("--defense", multiple=True, default=["all"], metavar="SPEC", help=_MANY)
@_run_options
@_json_option
def verify(defense: tuple[str, ...], out: Path, as_json: bool, **options: Any) -> None:
    """Score the published patches again, on your copy of the data."""
    defenses, job = DEFENSES.select(defense), _job(**options)
    from leaderboard import verification

    report, table = verification.verify(job, defenses, out)
    if as_json:
        _echo_json(report.rows())
    click.echo(
        f"{table.text()}\n\n`patchbench leaderboard {out}` ranks these with your own runs.",
    )
    report.raise_problems()


@main.command()
@_grid_options
@click.option(
    "--scale",
    "scales",
    multiple=True,
    type=_SCALE,
    default=[0.1, 0.15, 0.2, 0.25, 0.3],
    help="Repeat it for each size.",
)
@_run_options
def sweep(
    defense: tuple[str, ...],
    attack: tuple[str, ...],
    scales: tuple[float, ...],
    out: Path,
    **options: Any,
) -> None:
    """Tabulate and plot AP against the size of the patch."""
    cells, job = _cells(defense, attack), _job(**options)
    from leaderboard.sweep import sweep

    table, problems = sweep(job, cells, scales, out)
    if table:
        click.echo(f"{table}\nWrote {out / 'sweep.md'} and {out / 'sweep.png'}")
    if problems:
        raise UserError("\n".join(problems))


@main.command()
@click.argument("detectors", nargs=-1, required=True, metavar="DETECTOR...")
@click.option("--attack", default="adaptive", metavar="SPEC", help="What fits each patch.")
@_run_options
def matrix(detectors: tuple[str, ...], attack: str, out: Path, **options: Any) -> None:
    """Fit a patch on each detector, and score it on all of them."""
    spec, job = ATTACKS.parse(attack), _job(**options)
    from leaderboard.matrix import transfer_matrix

    click.echo(f"{transfer_matrix(job, detectors, spec, out)}\nWrote {out / 'matrix.md'}")


@main.command()
@_run_options
@click.option("--rounds", type=click.IntRange(0, 20), help="Rounds of adversarial training.")
@click.option(
    "--photos/--no-photos", default=True, help="Whether the report shows the dataset's images."
)
def reproduce(out: Path, photos: bool, **options: Any) -> None:
    """Run the Ad-YOLO paper's pipeline, and report on its claims."""
    job = _job(**options)
    from leaderboard.paper import pipeline

    click.echo(pipeline.reproduce(job, out, photos))


@main.command()
@click.argument("spec")
@click.option(
    "--kind", type=click.Choice(["defense", "attack", "detector"]), help="[default: by its form]"
)
@_model_options
def check(spec: str, kind: str | None, **options: Any) -> None:
    """Test your own defense, attack or detector against its contract."""
    job = _job(False, **options)
    from benchmark import checking

    for verdict, text in checking.check(job, spec, kind):
        click.echo(f"{verdict:<5} {text}")
        if verdict == "FAIL":
            raise click.exceptions.Exit(1)


@main.group(invoke_without_command=True)
@_cache_option
@click.pass_context
def cache(context: click.Context, cache: Path) -> None:
    """Show what the store holds."""
    from benchmark.housekeeping import inventory
    from leaderboard.summary import summarise_store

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
@click.option("--cache", type=_FOLDER, help="The store, if it was not named before `prune`.")
@click.pass_obj
def prune(named: Path, days: float, kind: tuple[str, ...], cache: Path | None) -> None:
    """Delete stored work. Results are kept, and so is everything while a command is running."""
    from benchmark import housekeeping
    from leaderboard.summary import summarise_store

    click.echo(f"Deleted:\n\n{summarise_store(housekeeping.prune(cache or named, days, kind))}")


@main.command()
@click.option("--defense", metavar="SPEC", help="Save this defense's model, and not a new M0.")
@_job_options
@click.option("--out", type=_FILE, required=True, help="The safetensors file to write.")
def train(defense: str | None, out: Path, retrain: bool, **options: Any) -> None:
    """Train a detector, and save it with its recipe and scores."""
    spec = DEFENSES.parse(defense or "none")
    bench = _workbench(retrain=retrain or not defense, **options)
    from leaderboard.tables import percent

    card = bench.save_model(bench.defended(spec), out)
    for name, ap in card.scores.items():
        click.echo(f"{name}: {percent(ap)}")
    use = "--detector yolov2" if card.body else f"--defense {spec.name}"
    click.echo(f"Saved. Use it with {use}:weights={out}")


@main.command()
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    required=True,
    help="A dataset's folder, or a COCO JSON file.",
)
@click.option("--detections", type=_EXISTING, help="A COCO results file.")
@click.option("--defense", metavar="SPEC", help="Or run this on the images, with nothing pasted.")
@click.option(
    "--ap-rule",
    type=click.Choice(["voc", "voc07", "coco"]),
    default="voc",
    help="voc is all-point.",
)
@click.option("--class", "label", default="person", help="The class whose AP is the headline.")
@_threshold_option
@_json_option
@_model_options
def score(
    data: Path,
    detections: Path | None,
    defense: str | None,
    ap_rule: Any,
    label: str,
    threshold: float,
    as_json: bool,
    **options: Any,
) -> None:
    """Score detections, or a defense, against a dataset's labels."""
    if (detections is None) == (defense is None):
        raise UserError("Give either --detections FILE or --defense SPEC.")
    from benchmark.score_report import read_labels, score_classes, score_files
    from benchmark.settings import Scoring
    from leaderboard.summary import summarise_scores

    with blaming("--threshold"):
        scoring = Scoring(ap_rule=ap_rule, threshold=threshold)
    if detections:
        report = score_files(data, detections, label, scoring)
    else:
        spec, dataset = DEFENSES.parse(str(defense)), read_labels(data)
        bench = _workbench(**options)
        found = bench.evaluate(bench.defended(spec), dataset)
        report = score_classes(found.truths, found.detections, label, scoring)
    _echo_json(report.model_dump()) if as_json else click.echo(summarise_scores(report))


@main.command()
@click.argument("images", nargs=-1, required=True, type=_EXISTING_FILE, metavar="IMAGE...")
@click.option("--defense", default="adyolo", metavar="SPEC", help="`none` is the plain detector.")
@_threshold_option
@click.option("--out", type=_FOLDER, default="results", help="Where the pictures go.")
@_json_option
@_model_options
def detect(
    images: tuple[Path, ...],
    defense: str,
    threshold: float,
    out: Path,
    as_json: bool,
    **options: Any,
) -> None:
    """Draw the people and patches in your own photographs."""
    spec, bench = DEFENSES.parse(defense), _workbench(**options)
    from benchmark.photographs import detect_photographs

    sightings = detect_photographs(images, bench.defended(spec), bench.testing, threshold, out)
    if as_json:
        _echo_json([sighting.model_dump(mode="json") for sighting in sightings])
    else:
        click.echo("\n".join(map(str, sightings)))


@main.command()
@click.argument("patch", type=_EXISTING_FILE)
@click.option(
    "--size-cm",
    type=click.FloatRange(1, 82),
    required=True,
    help="The side of the printed square. About 36 matches the default scale on an adult.",
)
@click.option("--out", type=_FILE, help="The PDF to write.  [default: PATCH's name and size, here]")
def export(patch: Path, size_cm: float, out: Path | None) -> None:
    """Write a patch as a PDF, to print at its true size."""
    from benchmark.print_sheet import write_print_sheet

    out = out or Path(f"{patch.stem}-{size_cm:g}cm.pdf")
    click.echo(f"Wrote {out}. Print it on {write_print_sheet(patch, size_cm, out)} at 100%.")


@main.group()
def data() -> None:
    """Download, check and export datasets."""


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
@click.argument("path", type=click.Path(path_type=Path))
@click.option(
    "--out", type=_FILE, help="The picture.  [default: results/inspect.png, and none with --json]"
)
@_json_option
def inspect(path: Path, out: Path | None, as_json: bool) -> None:
    """Show what patchbench reads from a dataset, and what is wrong with it."""
    from benchmark.data.inspection import draw_samples, inspected
    from benchmark.data.paths import read_path
    from leaderboard.summary import summarise_dataset

    dataset, sound = inspected(read_path(path))
    _echo_json(dataset.as_json()) if as_json else click.echo(summarise_dataset(dataset))
    if sound and (out := out or (None if as_json else Path("results/inspect.png"))):
        draw_samples(sound, out)
        click.echo(f"Drew some of it in {out}")


@data.command("export")
@click.option(
    "--attack", required=True, metavar="SPEC", help="Whose patches to paste, such as p0 or p1."
)
@click.option("--split", type=click.Choice(["I0", "I1"], case_sensitive=False), default="I1")
@_job_options
@click.option("--out", type=_FOLDER, required=True, help="A new folder.")
def export_data(attack: str, split: str, out: Path, **options: Any) -> None:
    """Write patched images, with person and patch boxes, as COCO JSON."""
    spec, bench = ATTACKS.parse(attack), _workbench(**options)
    from benchmark.patched_dataset import export_coco

    dataset = bench.splits.i0 if split == "I0" else bench.splits.i1
    click.echo(
        f"Wrote {export_coco(dataset, bench.attack(bench.detector, spec), bench.testing, out)}"
    )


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


if __name__ == "__main__":
    main()

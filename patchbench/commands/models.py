"""Commands that work with one model, plugin or patch."""

from pathlib import Path
from typing import Any

import click

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.commands import options
from patchbench.defenses import DEFENSES


@click.command()
@click.argument("spec")
@click.option(
    "--kind", type=click.Choice(["defense", "attack", "detector"]), help="[default: by its form]"
)
@options.of_model
def check(spec: str, kind: str | None, **chosen: Any) -> None:
    """Test your own defense, attack or detector against its contract."""
    job = options.make_job(False, **chosen)
    from patchbench.benchmark.run import checking

    for verdict, text in checking.check(job, spec, kind):
        click.echo(f"{verdict:<5} {text}")
        if verdict == "FAIL":
            raise click.exceptions.Exit(1)


@click.command()
@click.option("--defense", metavar="SPEC", help="Save this defense's model, and not a new M0.")
@options.of_job
@click.option("--out", type=options.FILE, required=True, help="The safetensors file to write.")
def train(defense: str | None, out: Path, retrain: bool, **chosen: Any) -> None:
    """Train a detector, and save it with its recipe and scores."""
    spec = DEFENSES.parse(defense or "none")
    bench = options.make_workbench(retrain=retrain or not defense, **chosen)
    from patchbench.leaderboard.tables import percent

    card = bench.save_model(bench.defended(spec), out)
    for name, ap in card.scores.items():
        click.echo(f"{name}: {percent(ap)}")
    use = "--detector yolov2" if card.body else f"--defense {spec.name}"
    click.echo(f"Saved. Use it with {use}:weights={out}")


@click.command()
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    required=True,
    help="A dataset's folder, or a COCO JSON file.",
)
@click.option("--detections", type=options.EXISTING, help="A COCO results file.")
@click.option("--defense", metavar="SPEC", help="Or run this on the images, with nothing pasted.")
@click.option(
    "--ap-rule",
    type=click.Choice(["voc", "voc07", "coco"]),
    default="voc",
    help="voc is all-point.",
)
@click.option("--class", "label", default="person", help="The class whose AP is the headline.")
@options.threshold
@options.json_flag
@options.of_model
def score(
    data: Path,
    detections: Path | None,
    defense: str | None,
    ap_rule: Any,
    label: str,
    threshold: float,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Score detections, or a defense, against a dataset's labels."""
    if (detections is None) == (defense is None):
        raise UserError("Give either --detections FILE or --defense SPEC.")
    from patchbench.benchmark.config.settings import Scoring
    from patchbench.benchmark.scoring.score_report import read_labels, score_classes, score_files
    from patchbench.experiments.summary import summarise_scores

    with as_user_error("--threshold"):
        scoring = Scoring(ap_rule=ap_rule, threshold=threshold)
    if detections:
        report = score_files(data, detections, label, scoring)
    else:
        spec, dataset = DEFENSES.parse(str(defense)), read_labels(data)
        bench = options.make_workbench(**chosen)
        found = bench.evaluate(bench.defended(spec), dataset)
        report = score_classes(found.truths, found.detections, label, scoring)
    options.echo_json(report.model_dump()) if as_json else click.echo(summarise_scores(report))


@click.command()
@click.argument("images", nargs=-1, required=True, type=options.EXISTING_FILE, metavar="FILE...")
@click.option("--defense", default="adyolo", metavar="SPEC", help="`none` is the plain detector.")
@options.threshold
@click.option("--out", type=options.FOLDER, default="results", help="Where the pictures go.")
@options.json_flag
@options.of_model
def detect(
    images: tuple[Path, ...],
    defense: str,
    threshold: float,
    out: Path,
    as_json: bool,
    **chosen: Any,
) -> None:
    """Draw the people and patches in your own photographs and videos."""
    spec, bench = DEFENSES.parse(defense), options.make_workbench(**chosen)
    from patchbench.benchmark.run.photographs import detect_photographs, output_names
    from patchbench.benchmark.run.video import detect_video, is_video

    given = bench.defended(spec), bench.testing, threshold
    videos, stills = ([path for path in images if is_video(path) == kind] for kind in (True, False))
    names = zip(videos, output_names(videos, ".mp4"), strict=True)
    results = [
        *(detect_photographs(stills, *given, out) if stills else ()),
        *(detect_video(video, *given, out / name) for video, name in names),
    ]
    if as_json:
        options.echo_json([result.model_dump(mode="json") for result in results])
    else:
        click.echo("\n".join(map(str, results)))


@click.command()
@click.argument("patch", type=options.EXISTING_FILE)
@click.option(
    "--size-cm",
    type=click.FloatRange(1, 82),
    required=True,
    help="The side of the printed square, or of one with an oblong's area. About 36 matches the "
    "default scale on an adult.",
)
@click.option(
    "--out", type=options.FILE, help="The PDF to write.  [default: PATCH's name and size, here]"
)
def export(patch: Path, size_cm: float, out: Path | None) -> None:
    """Write a patch as a PDF, to print at its true size."""
    from patchbench.benchmark.threat.print_sheet import write_print_sheet

    out = out or Path(f"{patch.stem}-{size_cm:g}cm.pdf")
    click.echo(f"Wrote {out}. Print it on {write_print_sheet(patch, size_cm, out)} at 100%.")

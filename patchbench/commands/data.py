"""Commands that fetch, check and export datasets."""

from pathlib import Path
from typing import Any

import click

from patchbench.attacks import ATTACKS
from patchbench.benchmark.config.catalogue import DOWNLOADS
from patchbench.commands import options
from patchbench.defenses import DEFENSES


@click.group()
def data() -> None:
    """Download, check and export datasets."""


@data.command()
@click.argument("name", type=click.Choice(list(DOWNLOADS)))
@click.option(
    "--mirror", metavar="URL", help="A folder that serves the same archives. Checksums still apply."
)
@options.data_root
def fetch(name: str, mirror: str | None, data_root: Path) -> None:
    """Download a dataset into the data root."""
    from patchbench.benchmark.data import fetch

    click.echo(f"{name} is at {fetch.fetch(DOWNLOADS[name], data_root, mirror)}")


@data.command()
@click.argument("path", type=click.Path(path_type=Path))
@click.option(
    "--out",
    type=options.FILE,
    help="The picture.  [default: results/inspect.png, and none with --json]",
)
@options.json_flag
def inspect(path: Path, out: Path | None, as_json: bool) -> None:
    """Show what patchbench reads from a dataset, and what is wrong with it."""
    from patchbench.benchmark.data.formats.paths import read_path
    from patchbench.benchmark.data.inspection import draw_samples, inspected
    from patchbench.experiments.summary import summarise_dataset

    dataset, sound = inspected(read_path(path))
    options.echo_json(dataset.as_json()) if as_json else click.echo(summarise_dataset(dataset))
    if sound and (out := out or (None if as_json else Path("results/inspect.png"))):
        draw_samples(sound, out)
        click.echo(f"Drew some of it in {out}")


@data.command("export")
@click.option(
    "--attack", required=True, metavar="SPEC", help="Whose patches to paste, such as p0 or p1."
)
@click.option(
    "--defense", metavar="SPEC", help="Attack this, and also write its detections as COCO results."
)
@click.option("--split", type=click.Choice(["I0", "I1"], case_sensitive=False), default="I1")
@options.of_job
@options.attack_seed
@click.option("--out", type=options.FOLDER, required=True, help="A new folder.")
def export_data(attack: str, defense: str | None, split: str, out: Path, **chosen: Any) -> None:
    """Write patched images, with person and patch boxes, as COCO JSON."""
    specs = ATTACKS.parse(attack), DEFENSES.parse(defense or "none")
    bench = options.make_workbench(**chosen)
    from patchbench.benchmark.run.patched_dataset import export_coco, export_detections

    dataset = bench.splits.i0 if split == "I0" else bench.splits.i1
    made = bench.attack(defended := bench.defended(specs[1]), specs[0])
    worn = bench.worn(defended, specs[0], made, dataset)
    click.echo(f"Wrote {export_coco(dataset, worn, bench.testing.with_threat(made.position), out)}")
    if defense:
        found = bench.evaluate(defended, dataset, worn, made.position).detections
        click.echo(f"Wrote {export_detections(found, bench.suite.threat.target, out)}")

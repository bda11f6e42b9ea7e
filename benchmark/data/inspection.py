"""Check that a dataset's images are sound, and draw a few of them with their labels."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from PIL import Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.duplicates import image_hashes, twins
from patchbench.benchmark.data.tagging import GREEN, ORANGE, Tag, tagged

_COLUMNS, _ROWS, _TILE = 4, 2, 360


def inspected(dataset: Dataset) -> tuple[Dataset, list[Sample]]:
    """The dataset with its images' faults among its problems, and the samples that have none."""
    with ThreadPoolExecutor(4) as pool:
        faults = list(pool.map(_fault, dataset.samples))
    problems = [*dataset.problems, *filter(None, faults)]
    sound = [sample for sample, fault in zip(dataset.samples, faults, strict=True) if not fault]
    hashes = image_hashes(sound)
    for copy, first in twins(hashes, hashes).items():
        if first < copy:
            problems.append(f"{sound[copy].id} is the same photograph as {sound[first].id}.")
    return replace(dataset, problems=problems), sound


def draw_samples(samples: list[Sample], path: Path) -> None:
    labelled = [sample for sample in samples if len(sample.truth.boxes)] or samples
    shown = labelled[:: max(1, len(labelled) // (_COLUMNS * _ROWS))][: _COLUMNS * _ROWS]
    rows = -(-len(shown) // _COLUMNS)
    sheet = Image.new("RGB", (min(len(shown), _COLUMNS) * _TILE, rows * _TILE), "white")
    for number, sample in enumerate(shown):
        row, column = divmod(number, _COLUMNS)
        sheet.paste(_tile(sample), (column * _TILE + 4, row * _TILE + 4))
    path.parent.mkdir(parents=True, exist_ok=True)
    sheet.save(path, "PNG")


def _fault(sample: Sample) -> str | None:
    try:
        sample.open()
    except UserError as error:
        return str(error)
    return None


def _tile(sample: Sample) -> Image.Image:
    tags = (
        Tag(box, f"{label} (ignored)", ORANGE) if ignore else Tag(box, label, GREEN)
        for label, box, ignore, _ in sample.truth.rows()
    )
    return tagged(sample.open(), _TILE - 8, tags, caption=sample.id)

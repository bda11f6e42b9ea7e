"""Read a dataset that has a label file for each image."""

import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from benchmark.data import pascal_text, voc, yolo
from benchmark.data.dataset import UNLABELLED, Annotation, Dataset, Sample
from benchmark.data.files import ImageFile, checked_truth
from benchmark.data.layout import Layout, Place
from benchmark.errors import UserError

Parser = Callable[[Path, tuple[int, int]], list[Annotation]]

_RICHEST_FIRST = "pascal-text", "voc", "yolo"


def read_layout(layout: Layout, unlabelled: bool) -> Dataset:
    """With `unlabelled`, finding no labels is no error."""
    root, images = layout.root, layout.images
    if not images:
        raise UserError(f"{root} is not a dataset: it holds no images, and no COCO JSON file.")
    by_format = {name: _paired(layout, name) for name in _RICHEST_FIRST}
    formats = [name for name in _RICHEST_FIRST if by_format[name].keys() & images.keys()]
    if not formats:
        return _without_labels(layout, unlabelled)
    format_, labels = formats[0], by_format[formats[0]]
    problems = [
        f"{root}: its {other} labels are passed over for its {format_} ones. To read them, "
        "name their folder."
        for other in formats[1:]
    ]
    labelled_folders = {labels[place].parent for place in labels.keys() & images.keys()}
    image_folders = {images[place].parent for place in labels.keys() & images.keys()}
    for place, path in labels.items():
        # Beside images, a text file may be anything. In a folder of labels it is one.
        beside = format_ == "yolo" and path.parent in image_folders
        if place not in images and path.parent in labelled_folders and not beside:
            raise UserError(f"{path}: there is no image named {path.stem} for these labels.")
    for folder in dict.fromkeys(p.parent for p in images.values() if p.parent not in image_folders):
        if format_ == "yolo" and folder != root:
            raise UserError(
                f"No image in {folder} has a label file. Add a `labels` folder for it, "
                "or name only the folder of a labelled split."
            )
        problems.append(f"{folder}: left out, because none of its images has a label file.")
    kept = {place: path for place, path in images.items() if path.parent in image_folders}
    categories: dict[str, str] = {}
    parse: Parser = voc.parse if format_ == "voc" else pascal_text.parse
    if format_ == "yolo":
        reader = yolo.Reader(root, labelled_folders, problems)
        parse, categories = reader.parse, reader.categories
    else:
        problems += [
            f"{kept.pop(p)}: left out, because it has no label file."
            for p in list(kept)
            if p not in labels
        ]
    return Dataset(
        str(root), format_, _samples(kept, labels, parse, problems), problems, categories
    )


def _paired(layout: Layout, format_: str) -> dict[Place, Path]:
    """Labels that say what they are may lie in a folder of any name, if stems tell them apart."""
    labels = layout.labels[format_]
    by_stem = {place[-1]: place for place in layout.images}
    if (
        format_ == "yolo"
        or labels.keys() & layout.images.keys()
        or len(by_stem) < len(layout.images)
    ):
        return labels
    moved = {by_stem.get(place[-1], place): path for place, path in labels.items()}
    return moved if len(moved) == len(labels) else labels


def _samples(
    images: dict[Place, Path], labels: dict[Place, Path], parse: Parser, problems: list[str]
) -> list[Sample]:
    """An id is the file's stem, with its folders only where stems repeat."""
    stems = Counter(place[-1] for place in images)
    shared = len(Path(os.path.commonpath([Path(*place[:-1]) for place in images])).parts)
    samples = []
    for place, path in images.items():
        picture = ImageFile(path)
        size = picture.size()
        annotations = parse(labels[place], size) if place in labels else []
        name = place[-1] if stems[place[-1]] == 1 else "/".join(place[shared:])
        samples.append(
            Sample(
                name, picture, *size, checked_truth(annotations, size, labels.get(place), problems)
            )
        )
    return samples


def _without_labels(layout: Layout, wanted: bool) -> Dataset:
    root = layout.root
    strays = [path for found in layout.labels.values() for path in found.values()]
    stems = {place[-1] for place in layout.images}
    if misplaced := next((path for path in strays if path.stem in stems), None):
        raise UserError(
            f"{misplaced} is not where its image's labels belong. Put YOLO labels beside their "
            "images, or in a folder named `labels` that mirrors the one named `images`."
        )
    if not wanted:
        raise UserError(
            f"{root} has images, but no labels were found for them: no `labels` or `annotations` "
            "folder, and no COCO file.\nTo score against the detector's own clean output, "
            'set labels = "detector" under [data] in a suite file.'
        )
    return Dataset(str(root), UNLABELLED, _samples(layout.images, {}, voc.parse, []))

"""Read a dataset that has a label file for each image."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import groupby, islice
from pathlib import Path

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import UNLABELLED, Annotation, Dataset, Sample
from patchbench.benchmark.data.files import ImageFile, checked_truth
from patchbench.benchmark.data.formats import foreign, pascal_text, voc, yolo
from patchbench.benchmark.data.formats.layout import THYS_LABELS, Layout, Place

Parser = Callable[[Path, tuple[int, int]], list[Annotation]]

_RICHEST_FIRST = "pascal-text", "voc", "yolo"
_SNIFFED = 8  # Files in each folder.


def read_layout(layout: Layout, unlabelled: bool) -> Dataset:
    """With `unlabelled`, finding no labels is no error."""
    root, images = layout.root, layout.images
    if not images:
        raise _foreign(layout) or UserError(
            f"{root} is not a dataset: it holds no images, and no COCO JSON file. "
            f"{foreign.LABEL_FORMATS}"
        )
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
    paired = [labels[place] for place in images if place in labels]
    labelled_folders = {path.parent for path in paired}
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
        reader = yolo.Reader(root, paired, problems)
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
    if labels.keys() & layout.images.keys():
        return labels
    if format_ == "yolo":
        inside = {p: path for p, path in labels.items() if path.parent.name.startswith(THYS_LABELS)}
        if len({path.parent.name for path in inside.values()}) != 1:
            return labels
        return {(*place[:-2], place[-1]): path for place, path in inside.items()}
    by_stem = {place[-1]: place for place in layout.images}
    if len(by_stem) < len(layout.images):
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
    root, unread = layout.root, _foreign(layout)
    strays = [path for found in layout.labels.values() for path in found.values()]
    stems = {place[-1] for place in layout.images}
    if unread and not wanted:
        raise unread
    if not unread and (misplaced := next((path for path in strays if path.stem in stems), None)):
        raise _misplaced(misplaced, layout)
    if not wanted:
        raise UserError(
            f"{root} has images, but no labels were found for them: no `labels` or `annotations` "
            f"folder, and no COCO file. {foreign.LABEL_FORMATS}\nTo score against the detector's "
            'own clean output, set labels = "detector" under [data] in a suite file.'
        )
    samples = _samples(layout.images, {}, voc.parse, [])
    return Dataset(str(root), UNLABELLED, samples, [str(unread)] if unread else [])


def _misplaced(path: Path, layout: Layout) -> UserError:
    if path.parent.name.startswith(THYS_LABELS):
        cure = f"If there are several `{THYS_LABELS}` folders, name one of them as the dataset."
    elif path not in layout.labels["yolo"].values():
        cure = "Put them beside their images, or in a folder named `annotations` that mirrors them."
    elif foreign.format_of(path) or not path.stat().st_size:
        cure = (
            "Put YOLO labels beside their images, or in a folder named `labels` that mirrors the "
            "one named `images`."
        )
    else:
        return foreign.unreadable(path, "it is in no format that is read")
    return UserError(f"{path} is not where its image's labels belong. {cure}")


def _foreign(layout: Layout) -> UserError | None:
    """The error for the first labels in a format that is not read, if there are any."""
    files = sorted(
        [*layout.others, *(p for found in layout.labels.values() for p in found.values())]
    )
    folders = groupby(files, key=lambda path: path.parent)
    sniffed = (path for _, paths in folders for path in islice(paths, _SNIFFED))
    return next(filter(None, map(foreign.refusal, sniffed)), None)

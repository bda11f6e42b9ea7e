"""PASCAL Annotation 1.00 text files, as INRIA Person and Penn-Fudan have them."""

import re
from pathlib import Path

from benchmark.data.dataset import Annotation, Dataset, class_name
from benchmark.data.files import IMAGE_SUFFIXES, files_by_stem, labelled_image
from benchmark.errors import UserError, blaming

_POINT = r"\(\s*(-?\d+(?:\.\d+)?)\s*,\s*(-?\d+(?:\.\d+)?)\s*\)"
_BOX = re.compile(rf'Bounding box for object\s+\d+\s+"([^"\n]+)"[^:\n]*:\s*{_POINT}\s*-\s*{_POINT}')
_COUNT = re.compile(r"Objects with ground truth\s*:\s*(\d+)")
_ORIGIN = re.compile(rf"Top left pixel co-ordinates\s*:\s*{_POINT}")


def read_pascal_text(label_folder: Path, image_folder: Path) -> Dataset:
    images = files_by_stem(image_folder, IMAGE_SUFFIXES)
    labels = files_by_stem(label_folder, {".txt"})
    problems = [
        f"{path}: left out, because it has no label file."
        for stem, path in images.items()
        if stem not in labels
    ]
    samples = [labelled_image(path, _parse(path), images, problems) for path in labels.values()]
    return Dataset(str(label_folder.parent), "pascal-text", samples, problems)


def _parse(path: Path) -> list[Annotation]:
    with blaming(path):
        text = path.read_text("latin-1")
    count, rows = _COUNT.search(text), _BOX.findall(text)
    if count is None:
        raise UserError(
            f"{path}: no 'Objects with ground truth' line. "
            "Expected a PASCAL 1.00 annotation, in Latin-1 or UTF-8."
        )
    if int(count[1]) != len(rows):
        raise UserError(f"{path}: announces {count[1]} objects, but {len(rows)} boxes can be read.")
    origin = _ORIGIN.search(text)
    first = float(origin[1]) if origin else 1.0
    annotations = []
    for label, *corners in rows:
        left, top, right, bottom = (float(value) - first for value in corners)
        # The far corner names the last pixel inside the box.
        annotations.append(Annotation(class_name(label), (left, top, right + 1, bottom + 1)))
    return annotations

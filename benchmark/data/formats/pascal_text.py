"""PASCAL Annotation 1.00 text files, as INRIA Person and Penn-Fudan have them."""

import re
from pathlib import Path

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import LABEL_BYTES, bounded
from patchbench.benchmark.data.dataset import Annotation
from patchbench.benchmark.data.files import check_stated_size

_POINT = r"\(\s*(-?\d+(?:\.\d+)?)\s*,\s*(-?\d+(?:\.\d+)?)\s*\)"
_BOX = re.compile(
    r'Bounding box for object\s+\d+\s+"([^"\n]{1,200})"[^:\n]{0,200}:'
    rf"\s*{_POINT}\s*-\s*{_POINT}"
)
_COUNT = re.compile(r"Objects with ground truth\s*:\s*(\d+)")
_SIZE = re.compile(r"Image size[^:\n]{0,200}:\s*(\d+)\s*x\s*(\d+)", re.IGNORECASE)
_ORIGIN = re.compile(rf"Top left pixel co-ordinates\s*:\s*{_POINT}")


def parse(path: Path, size: tuple[int, int]) -> list[Annotation]:
    with as_user_error(path):
        text = bounded(path, LABEL_BYTES).read_text("latin-1")
        if stated := _SIZE.search(text):
            check_stated_size((int(stated[1]), int(stated[2])), size, "its `Image size` line")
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

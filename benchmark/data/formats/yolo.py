"""YOLO text labels."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from pathlib import Path

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import LABEL_BYTES, read_text
from patchbench.benchmark.data.dataset import Annotation
from patchbench.benchmark.data.formats import foreign
from patchbench.benchmark.data.formats.comments import uncommented
from patchbench.benchmark.data.formats.data_yaml import YAML_SUFFIXES, descriptions, name_files

_OVERSHOOT = 0.5  # A box may run this far past the image. Further, and it is not a fraction.
_BOX_AND_SCORE = 5
_SAMPLED = 1000
_JOINTS = 17  # COCO's keypoints.
_SLACK = 0.02  # How far a keypoint may lie outside its box.
_DECLARE_POSES = "If they are a box and its keypoints, give their `kpt_shape` in a data.yaml"


class Reader:
    def __init__(self, root: Path, labels: Sequence[Path], problems: list[str]) -> None:
        self._root, self._labels, self._problems = root, labels, problems
        folders = {path.parent for path in labels}
        files = [root] if root.suffix.lower() in YAML_SUFFIXES else name_files(root, folders)
        described = dict(descriptions(files))
        named = {file: d.categories for file, d in described.items() if d.names}
        self._source = next(iter(named), None)
        self.categories = next(iter(named.values()), {})
        self._has_poses = any(description.kpt_shape for description in described.values())
        for file, categories in named.items():
            if categories != self.categories:
                raise UserError(
                    f"{self._source} and {file} name different classes. Keep one, or name "
                    "the YAML file as the dataset."
                )
        if not named:
            problems.append(f"{root}: no data.yaml or classes.txt, so class 0 is taken for person.")

    def parse(self, path: Path, size: tuple[int, int]) -> list[Annotation]:
        annotations = []
        for line, number, values in _rows(path):
            with as_user_error(f"{path}, line {line}"):
                annotations.append(self._annotation(number, values, size))
        # Exports repeat rows, and the second of a pair could never be found.
        return list(dict.fromkeys(annotations))

    @cached_property
    def _has_outlines(self) -> bool:
        """Whether long rows are outlines, and not boxes with more after them. One row seldom
        tells, but a dataset's do: outlines vary in length, and the other kinds cannot."""
        every = (values for path in self._labels for _, _, values in _rows(path))
        long = (values for values in every if len(values) > _BOX_AND_SCORE)
        rows = list(islice(long, _SAMPLED))
        if len({len(row) for row in rows}) > 1:
            return True
        if all(len(row) == 6 and row[5].is_integer() for row in rows):
            self._problems.append(
                f"{self._root}: rows of 7 numbers are read as a class, a box, a confidence and "
                "a track id, and not as triangles."
            )
            return False
        if all(map(_has_visibility_flags, rows)):
            return False
        if 2 * sum(map(_has_points_in_its_box, rows)) > len(rows):
            raise ValueError(f"these numbers do not look like an outline. {_DECLARE_POSES}")
        return True

    def _annotation(self, number: float, values: list[float], size: tuple[int, int]) -> Annotation:
        outline = len(values) > _BOX_AND_SCORE and not self._has_poses and self._has_outlines
        if outline and len(values) % 2:
            raise ValueError(
                f"{len(values)} numbers follow the class, so they are not an outline's points. "
                f"Remove any confidence or track id. {_DECLARE_POSES}"
            )
        x, y, width, height = values[:4]
        if not all(-_OVERSHOOT <= v <= 1 + _OVERSHOOT for v in (values if outline else values[:4])):
            raise ValueError(
                "coordinates must be fractions of the image, from 0 to 1, and not pixels"
            )
        xs, ys = (
            (values[::2], values[1::2])
            if outline
            else ([x - width / 2, x + width / 2], [y - height / 2, y + height / 2])
        )
        left, right, top, bottom = (
            round(pick(along) * length, 6)
            for along, length in zip((xs, ys), size, strict=True)
            for pick in (min, max)
        )
        return Annotation(self._label(number), (left, top, right, bottom))

    def _label(self, number: float) -> str:
        if not number.is_integer() or number < 0:
            raise ValueError(f"the class must be a whole number, and not {number:g}")
        key = str(int(number))
        if self._source and key not in self.categories:
            raise ValueError(f"{self._source} names no class {key}")
        return self.categories.get(key, key if number else "person")


def _rows(path: Path) -> Iterator[tuple[int, float, list[float]]]:
    """Each row's line, its class, and the numbers after that."""
    with as_user_error(path):
        lines = read_text(path, LABEL_BYTES).splitlines()
    for line, text in enumerate(lines, 1):
        with as_user_error(f"{path}, line {line}"):
            fields = uncommented(text).split()
        if fields:
            try:
                number, x, y, width, height, *more = map(float, fields)
            except ValueError:
                raise foreign.refusal(path) or UserError(
                    f"{path}, line {line}: expected a class number, x, y, width and height, as in "
                    f"0 0.5 0.5 0.2 0.6. {foreign.LABEL_FORMATS}"
                ) from None
            yield line, number, [x, y, width, height, *more]


def _has_visibility_flags(row: list[float]) -> bool:
    """Keypoints as x, y and 0, 1 or 2. An outline along the image's edge has a few 0s and 1s."""
    flags = row[6::3]
    telling = len(row) % 2 == 1 or 2 in flags or len(flags) > 4
    return len(row) % 3 == 1 and set(flags) <= {0, 1, 2} and telling


def _has_points_in_its_box(row: list[float]) -> bool:
    """Keypoints as x and y, with 0 0 for a hidden one. In an outline, the pair that would be the
    width and height is a point like the others."""
    x, y, width, height = row[:4]

    def inside(across: float, down: float) -> bool:
        return abs(across - x) <= width / 2 + _SLACK and abs(down - y) <= height / 2 + _SLACK

    points = list(zip(row[4::2], row[5::2], strict=False))
    fits = len(points) > 2 and all(point == (0, 0) or inside(*point) for point in points)
    return fits and (not inside(width, height) or (0, 0) in points or len(points) == _JOINTS)

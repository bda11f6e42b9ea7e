"""YOLO text labels, and the data.yaml or list of names that goes with them."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import yaml
from pydantic import BaseModel

from benchmark.data.dataset import Annotation, class_name
from benchmark.data.layout import IMAGE_FOLDERS, LABEL_FOLDERS, NAME_FILES, relocated
from benchmark.data.names import read_names
from benchmark.errors import UserError, blaming
from benchmark.limits import LABEL_BYTES, SETTINGS_BYTES, read_text

YAML_SUFFIXES = ".yaml", ".yml"
_SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test", "obj_train_data"}
_OVERSHOOT = 0.5  # A box may run this far past the image. Further, and it is not a fraction.


class Description(BaseModel):
    """A data.yaml."""

    names: list[str] | dict[int, str] = []
    kpt_shape: list[int] = []
    path: str = ""
    train: str | list[str] = []
    val: str | list[str] = []
    test: str | list[str] = []

    @classmethod
    def read(cls, file: Path) -> "Description":
        with blaming(file, yaml.YAMLError):
            # This loader leaves every value a string, so a class called `no` stays one.
            return cls.model_validate(
                yaml.load(read_text(file, SETTINGS_BYTES), yaml.BaseLoader) or {}
            )

    @property
    def categories(self) -> dict[str, str]:
        pairs = self.names.items() if isinstance(self.names, dict) else enumerate(self.names)
        return {str(number): class_name(name) for number, name in pairs}

    def locate(self, file: Path, split: str) -> list[Path]:
        """The folders or lists of a split's images, or of every split's."""
        if split not in {"", "train", "val", "test"}:
            raise UserError(f"{file}: a split is train, val or test, and not {split!r}.")
        values = [getattr(self, name) for name in ([split] if split else ["train", "val", "test"])]
        entries = [
            e for v in values for e in ([v] if isinstance(v, str) else v) if e not in {"", "null"}
        ]
        if split and not entries:
            raise UserError(f"{file} has no {split} split.")
        bases = [file.parent / self.path.replace("\\", "/"), file.parent]
        found = {entry: relocated(entry, bases) for entry in entries}
        # Exports list splits that they left empty, so only one that was asked for must exist.
        if missing := [
            e for e, path in found.items() if not path and (split or not any(found.values()))
        ]:
            raise UserError(f"{file}: there is no {missing[0]}.")
        return list(dict.fromkeys(filter(None, found.values())))


def name_files(root: Path, folders: Iterable[Path] = ()) -> list[Path]:
    """Files that may name the classes, from the label folders up to the dataset's own."""
    searched: dict[Path, None] = {}
    for folder in (*sorted(folders), root if root.is_dir() else root.parent):
        searched[folder] = None
        while folder != folder.parent and (
            root in folder.parents or _is_a_part(folder) or _is_a_part(folder.parent)
        ):
            searched[folder := folder.parent] = None
    return [
        path
        for folder in searched
        for path in sorted(folder.glob("[!.]*"))
        if path.name.lower() in NAME_FILES or path.suffix.lower() in (*YAML_SUFFIXES, ".names")
    ]


def _is_a_part(folder: Path) -> bool:
    return folder.name.lower() in IMAGE_FOLDERS | LABEL_FOLDERS | _SPLIT_FOLDERS


class Reader:
    def __init__(self, root: Path, folders: Iterable[Path], problems: list[str]) -> None:
        files = [root] if root.suffix.lower() in YAML_SUFFIXES else name_files(root, folders)
        described = dict(_descriptions(files))
        self._source = next(iter(described), None)
        first = described[self._source] if self._source else Description()
        self.categories = first.categories
        self._has_poses = any(description.kpt_shape for description in described.values())
        for file, other in described.items():
            if other.categories != self.categories:
                raise UserError(
                    f"{self._source} and {file} name different classes. Keep one, or name "
                    "the YAML file as the dataset."
                )
        if not described:
            problems.append(f"{root}: no data.yaml or classes.txt, so class 0 is taken for person.")

    def parse(self, path: Path, size: tuple[int, int]) -> list[Annotation]:
        with blaming(path):
            lines = read_text(path, LABEL_BYTES).splitlines()
        annotations = []
        for number, line in enumerate(lines, 1):
            if fields := line.partition("#")[0].split():
                with blaming(f"{path}, line {number}"):
                    annotations.append(self._annotation(fields, size))
        # Exports repeat rows, and the second of a pair could never be found.
        return list(dict.fromkeys(annotations))

    def _annotation(self, fields: list[str], size: tuple[int, int]) -> Annotation:
        try:
            number, x, y, width, height, *more = map(float, fields)
        except ValueError:
            raise ValueError(
                "expected a class number, x, y, width and height, as in 0 0.5 0.5 0.2 0.6"
            ) from None
        values = [x, y, width, height]
        if outline := bool(more) and not len(more) % 2 and not self._has_poses:
            values += more
        if not all(-_OVERSHOOT <= value <= 1 + _OVERSHOOT for value in values):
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


def _descriptions(files: Iterable[Path]) -> Iterator[tuple[Path, Description]]:
    for file in files:
        if file.suffix.lower() not in YAML_SUFFIXES:
            yield file, Description(names=read_names(file))
        elif _mentions_names(file):
            yield file, Description.read(file)


def _mentions_names(file: Path) -> bool:
    """Other YAML files lie in such folders too."""
    with blaming(file):
        return any(
            line.startswith("names") for line in read_text(file, SETTINGS_BYTES).splitlines()
        )

"""A YOLO dataset's data.yaml or list of names: where it lies, and what it says."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import yaml
from pydantic import BaseModel, ConfigDict, TypeAdapter

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import SETTINGS_BYTES, read_text
from patchbench.benchmark.data.formats.layout import (
    IMAGE_FOLDERS,
    LABEL_FOLDERS,
    NAME_FILES,
    SPLIT_NAME,
    all_relocated,
    parts_of,
    place_of,
    relocated,
)
from patchbench.benchmark.data.formats.names import read_names

YAML_SUFFIXES = ".yaml", ".yml"
_SPLIT_FOLDERS = {"train", "val", "valid", "validation", "test", "obj_train_data"}
_SPLITS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NULL = {"", "null", "~", "None"}
_DESCRIBES_CLASSES = re.compile(r"""\b(?:names|kpt_shape)["']?\s*:""")
_Entries = TypeAdapter(dict[str, str | list[str]])


class Description(BaseModel):
    """A data.yaml. Its other keys may be splits, which CVAT names after a project's subsets."""

    model_config = ConfigDict(extra="allow")

    names: list[str] | dict[int, str] = []
    kpt_shape: list[int] = []
    path: str = ""

    @classmethod
    def read(cls, file: Path) -> "Description":
        with as_user_error(file, yaml.YAMLError):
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
        entries = self._entries(file, split)
        if split and not entries:
            keys = filter(_usual, self.model_extra or {})
            known = ", ".join(key for key in keys if self._entries(file, key)) or "none"
            raise UserError(f"{file} has no {split} split. It has {known}.")
        every = list(dict.fromkeys([*entries, *self._entries(file, "")]))
        bases = [relocated(self.path, [file.parent]) or file.parent, file.parent]
        present = [e for e in every if not _is_overshot(e, relocated(e, bases), len(every) > 1)]
        found = all_relocated(present, bases, file)
        places = [place for entry in entries if (place := found.get(entry))]
        # Exports list splits that they left empty, so only one that was asked for must exist.
        if len(places) < len(entries) and (split or not places):
            missing = next(entry for entry in entries if not found.get(entry))
            under = f", or under its `path`, {self.path}" if self.path not in _NULL else ""
            raise UserError(f"{file}: there is no {missing} beside it{under}.")
        return list(dict.fromkeys(places))

    def _entries(self, file: Path, split: str) -> list[str]:
        keys = self.model_extra or {}
        wanted = [_usual(split) or split] if split else ["train", "val", "test"]
        alike = [key for name in wanted for key in keys if _usual(key) == name]
        named = [split] if split in keys else alike
        with as_user_error(file):
            values = _Entries.validate_python({key: keys[key] for key in named})
        return [
            e for v in values.values() for e in ([v] if isinstance(v, str) else v) if e not in _NULL
        ]


def _usual(key: str) -> str | None:
    return _SPLITS.get(key.lower())


def _is_overshot(entry: str, found: Path | None, has_siblings: bool) -> bool:
    """Whether all that was found of `valid/images` is an `images`, which may hold every split."""
    *_, above, name = ["", "", *parts_of(entry)]
    return bool(
        found
        and name.lower() in IMAGE_FOLDERS
        and above not in {"", found.parent.name}
        and (has_siblings or SPLIT_NAME.fullmatch(above))
    )


def name_files(root: Path, folders: Iterable[Path] = ()) -> list[Path]:
    """Files that may name the classes, from the label folders up to the dataset's own. If there
    are none, those YAML files just above it that point into it."""
    searched: dict[Path, None] = {}
    starts = [*sorted(folders), root if root.is_dir() else root.parent]
    for folder in starts:
        searched[folder] = None
        while folder != folder.parent and (
            root in folder.parents or _is_a_part(folder) or _is_a_part(folder.parent)
        ):
            searched[folder := folder.parent] = None
    near = [
        path
        for folder in searched
        for path in sorted(folder.glob("[!.]*"))
        if path.name.lower() in NAME_FILES or path.suffix.lower() in (*YAML_SUFFIXES, ".names")
    ]
    top = min(searched, key=lambda folder: len(folder.parts))
    above = (path for folder in top.parents[:2] for path in sorted(folder.glob("[!.]*.y*ml")))
    return near or [path for path in above if _points_at(path, starts[0], top)]


def _is_a_part(folder: Path) -> bool:
    return folder.name.lower() in IMAGE_FOLDERS | LABEL_FOLDERS | _SPLIT_FOLDERS


def _points_at(file: Path, labels: Path, top: Path) -> bool:
    """Whether it has a split that holds these labels' images, or a list in their dataset."""
    ours = Path(*place_of(labels / "any"))
    with suppress(UserError):  # It may be anybody's file.
        return any(
            place.is_relative_to(top)
            and (place.is_file() or ours.is_relative_to(Path(*place_of(place / "any")).parent))
            for place in Description.read(file).locate(file, "")
        )
    return False


def descriptions(files: Iterable[Path]) -> Iterator[tuple[Path, Description]]:
    """Other YAML files lie in such folders too, and are passed over."""
    for file in files:
        if file.suffix.lower() not in YAML_SUFFIXES:
            yield file, Description(names=read_names(file))
            continue
        with as_user_error(file):
            if not _DESCRIBES_CLASSES.search(read_text(file, SETTINGS_BYTES)):
                continue
        if (description := Description.read(file)).names or description.kpt_shape:
            yield file, description

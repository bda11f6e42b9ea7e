"""Recognise a dataset from its folders: which files are its images, and which their labels.

Images and labels pair up by their paths, less the folders that only say what a file is. So
`images/val/a.jpg` meets `labels/val/a.txt`, and `Test/pos/a.png` meets `Test/annotations/a.txt`.
"""

import mmap
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import DATASET_FILES
from patchbench.benchmark.data.files import IMAGE_SUFFIXES
from patchbench.benchmark.data.formats import foreign

IMAGE_FOLDERS = {"images", "image", "imgs", "img", "jpegimages", "pngimages", "pos"}
LABEL_FOLDERS = {"labels", "annotations", "annotation", "anns", "xml", "xmls"}
NAME_FILES = {"classes.txt", "labels.txt", "_darknet.labels", "_classes.txt"}
_NEITHER = {"__macosx", "imagesets", "pedmasks", "segmentationclass", "segmentationobject"}
THYS_LABELS = "yolo-labels"  # Inside the folder of images. Others add a detector's name to it.
SPLIT_NAME = re.compile(r"(?:train|val|valid|validation|test|trainval)\d*", re.IGNORECASE)
KEYPOINTS = "person_keypoints_"
_OTHER_COCO = ("captions_", KEYPOINTS, "image_info_", "stuff_", "panoptic_")
_PASCAL_SIGNS = b"PASCAL Annotation", b"Objects with ground truth"
_SNIFFED = 8

Place = tuple[str, ...]


@dataclass
class Layout:
    """`images`, and each format's `labels`, are by place. `coco` has the COCO files, and
    `others` has whatever else may hold labels."""

    root: Path
    images: dict[Place, Path] = field(default_factory=dict)
    labels: dict[str, dict[Place, Path]] = field(default_factory=lambda: defaultdict(dict))
    coco: list[Path] = field(default_factory=list)
    others: list[Path] = field(default_factory=list)

    def files(self) -> list[Path]:
        labels = (path for found in self.labels.values() for path in found.values())
        return [*self.images.values(), *labels, *self.coco]

    def has_pairs(self) -> bool:
        return any(self.images.keys() & found.keys() for found in self.labels.values())

    def add(self, files: Iterable[Path]) -> None:
        texts = defaultdict(list)
        for path in files:
            suffix = path.suffix.lower()
            if suffix in IMAGE_SUFFIXES:
                _put(self.images, path)
            elif suffix == ".xml":
                _put(self.labels["voc"], path)
            elif suffix == ".json" and _is_coco(path):
                self.coco.append(path)
            elif suffix == ".txt" and path.name.lower() not in NAME_FILES:
                texts[path.parent].append(path)
            elif suffix in foreign.SUFFIXES:
                self.others.append(path)
        for paths in texts.values():
            table = self.labels["pascal-text" if _are_pascal(paths) else "yolo"]
            for path in paths:
                _put(table, path)


def place_of(path: Path) -> Place:
    roles = IMAGE_FOLDERS | LABEL_FOLDERS
    return (*(part for part in path.parts[:-1] if part.lower() not in roles), _stem(path))


def find_layout(folder: Path) -> Layout:
    """A folder of images alone, or of labels alone, is joined by its twin."""
    layout = Layout(folder)
    layout.add(_walk(folder))
    if folder.name.startswith(THYS_LABELS) and not layout.images:
        layout.images = images_in(folder.parent)
    elif not layout.has_pairs() and not layout.coco:
        for twin in twins(folder, LABEL_FOLDERS if layout.images else IMAGE_FOLDERS):
            layout.add(_walk(twin))
    if layout.images and not layout.coco and not any(layout.labels.values()):
        named = (f"annotations/*{folder.name}.json", f"{folder.name}.json")
        near = (p for above in folder.parents[:2] for name in named for p in above.glob(name))
        layout.add(dict.fromkeys(near))
    return layout


def images_in(folder: Path) -> dict[Place, Path]:
    layout = Layout(folder)
    layout.add(path for path in _walk(folder) if path.suffix.lower() in IMAGE_SUFFIXES)
    return layout.images


def layout_of(root: Path, images: Iterable[Path]) -> Layout:
    """Just these images, with whatever labels lie beside them or in their folders' twins."""
    layout = Layout(root)
    layout.add(images)
    for folder in dict.fromkeys(path.parent for path in layout.images.values()):
        near = (path for place in (folder, *twins(folder, LABEL_FOLDERS)) for path in _walk(place))
        layout.add(
            p for p in near if p.suffix.lower() in {".txt", ".xml"} and place_of(p) in layout.images
        )
    return layout


def twins(folder: Path, roles: set[str]) -> list[Path]:
    """`x/images/val` has the twin `x/labels/val`."""
    for role in (folder, *folder.parents[:2]):
        if role.name.lower() in IMAGE_FOLDERS | LABEL_FOLDERS:
            others = (other for other in sorted(role.parent.iterdir()) if other != role)
            found = (o / folder.relative_to(role) for o in others if o.name.lower() in roles)
            return [twin for twin in found if twin.is_dir()]
    return []


def relocated(written: str, bases: Iterable[Path]) -> Path | None:
    """A path that may have been written on another machine: its longest tail that exists here."""
    parts, folders = Path(written.replace("\\", "/")).parts, list(bases)
    tails = (base.joinpath(*parts[start:]) for start in range(len(parts)) for base in folders)
    return next((Path(os.path.abspath(tail)) for tail in tails if os.path.exists(tail)), None)


def all_relocated(paths: Iterable[str], bases: list[Path], origin: Path) -> dict[str, Path | None]:
    """Two paths must not be cut down to one tail: `day/1.jpg` is not `night/1.jpg`."""
    found = {written: relocated(written, bases) for written in paths}
    first: dict[Path, str] = {}
    for written, path in found.items():
        if path and (other := first.setdefault(path, written)) != written:
            tails = (reversed(parts_of(each)) for each in (written, other))
            if any(ours != theirs for ours, theirs in zip(*tails, strict=False)):
                raise UserError(
                    f"{origin}: {other} and {written} cannot both be {path}. Correct the paths."
                )
    return found


def parts_of(written: str) -> list[str]:
    return [part for part in Path(written.replace("\\", "/")).parts if part != ".."]


def _walk(folder: Path) -> Iterator[Path]:
    """Hidden files are passed over: macOS leaves a `._` twin beside each real one."""

    def refuse(error: OSError) -> None:
        raise UserError(f"{error.filename}: {error.strerror}")

    visited, count = set(), 0
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(f for f in folders if f[0] != "." and f.lower() not in _NEITHER)
        if (count := count + len(names)) > DATASET_FILES:
            raise UserError(f"{folder} holds over {DATASET_FILES:,} files, which is the limit.")
        yield from (Path(parent, name) for name in sorted(names) if name[0] != ".")


def _stem(path: Path) -> str:
    """Some tools name the labels of a.jpg a.jpg.txt. macOS writes accents as two characters."""
    inner = Path(path.stem)
    label = path.suffix.lower() not in IMAGE_SUFFIXES and inner.suffix.lower() in IMAGE_SUFFIXES
    return unicodedata.normalize("NFC", inner.stem if label else path.stem)


def _put(table: dict[Place, Path], path: Path) -> None:
    if (other := table.setdefault(place_of(path), path)) != path:
        raise UserError(f"{path} and {other} share a name. Keep one.")


def _are_pascal(paths: list[Path]) -> bool:
    """One folder's text files are of one format. If all are empty, the folder's name decides."""
    starts = list(islice(filter(None, map(_start, paths)), _SNIFFED))
    if not starts:
        return paths[0].parent.name.lower().startswith("annotation")
    return any(sign in start for start in starts for sign in _PASCAL_SIGNS)


def _start(path: Path) -> bytes:
    with as_user_error(path), path.open("rb") as file:
        return file.read(2048)


def _is_coco(path: Path) -> bool:
    if path.name.startswith(_OTHER_COCO) or not path.stat().st_size:
        return False
    with as_user_error(path), path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return content.find(b'"images"') >= 0 and content.find(b'"annotations"') >= 0

"""From any path that a user may give for a dataset, to its files and then to its samples."""

import re
from pathlib import Path

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import DATASET_BYTES, read_text
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.files import IMAGE_SUFFIXES, ImageFile
from patchbench.benchmark.data.formats import foreign
from patchbench.benchmark.data.formats.coco import read_coco
from patchbench.benchmark.data.formats.data_yaml import YAML_SUFFIXES, Description, name_files
from patchbench.benchmark.data.formats.folders import read_layout
from patchbench.benchmark.data.formats.layout import (
    KEYPOINTS,
    Layout,
    all_relocated,
    find_layout,
    images_in,
    layout_of,
)

_YAML_SPLIT = re.compile(r"(.*\.ya?ml):([\w-]+)", re.IGNORECASE)


def read_path(path: Path, unlabelled: bool = False) -> Dataset:
    layout = _layout(path)
    if coco := _coco_file(layout):
        return read_coco(coco)
    return read_layout(layout, unlabelled)


def files_of(path: Path) -> list[Path]:
    """Every file that `read_path` would depend on."""
    layout = _layout(path)
    if coco := _coco_file(layout):
        pictures = (sample.picture for sample in read_coco(coco).samples)
        return [coco, *(picture.path for picture in pictures if isinstance(picture, ImageFile))]
    folders = {file.parent for file in layout.labels["yolo"].values()}
    return [layout.root, *layout.files(), *name_files(layout.root, folders)]


def exists(path: Path) -> bool:
    return _with_split(path)[0].exists()


def _with_split(path: Path) -> tuple[Path, str]:
    match = _YAML_SPLIT.fullmatch(str(path.absolute()))
    return (Path(match[1]), match[2]) if match else (path.absolute(), "")


def _layout(written: Path) -> Layout:
    path, split = _with_split(written)
    suffix = path.suffix.lower()
    if not path.exists():
        raise UserError(f"{written} does not exist.")
    if path.is_dir():
        return find_layout(path)
    if suffix in YAML_SUFFIXES:
        places = Description.read(path).locate(path, split) or [path.parent]
        return layout_of(path, (image for place in places for image in _images(place)))
    if suffix == ".txt":
        if refusal := foreign.refusal(path):
            raise refusal
        return layout_of(path, _images(path))
    if suffix in {*IMAGE_SUFFIXES, ".xml", ".zip", ".tar", ".gz"}:
        raise foreign.unreadable(
            path,
            "it is not a dataset. Name a folder, a COCO JSON file, a data.yaml or a list of images",
        )
    return Layout(path, coco=[path])


def _images(place: Path) -> list[Path]:
    """Those in a folder, or in a list of paths or, as under VOC's ImageSets, of ids."""
    if place.is_dir():
        return list(images_in(place).values())
    with as_user_error(place):
        lines = [line.strip() for line in read_text(place, DATASET_BYTES).splitlines()]
    year = next((above.parent for above in place.parents[:2] if above.name == "ImageSets"), None)
    by_id = {p[-1]: image for p, image in images_in(year / "JPEGImages").items()} if year else {}
    by_path = {} if year else all_relocated(lines, [place.parent], place)
    images = set()
    for number, line in enumerate(lines, 1):
        if line:
            # VOC's lists for one class follow each id with a flag.
            image = by_id.get(line, by_id.get(line.split()[0])) if year else by_path[line]
            if image is None or image.suffix.lower() not in IMAGE_SUFFIXES:
                raise UserError(f"{place}, line {number}: there is no image {line!r}.")
            images.add(image)
    return sorted(images)


def _coco_file(layout: Layout) -> Path | None:
    """A COCO file yields to labels that lie with each image, unless those are only YOLO's."""
    if any(layout.labels[name].keys() & layout.images.keys() for name in ("pascal-text", "voc")):
        return None
    files = layout.coco
    if not files and not layout.has_pairs():  # These have the boxes of people, and no others.
        files = [path for path in layout.others if path.name.startswith(KEYPOINTS)]
    if len(files) > 1:
        names = ", ".join(map(str, files[:4]))
        raise UserError(f"{layout.root} has several COCO files. Name one of them: {names}")
    return next(iter(files), None)

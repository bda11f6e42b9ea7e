"""From a name such as `inria:train`, or a path, to a dataset."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmark.catalogue import DOWNLOADS
from benchmark.data.coco import read_coco
from benchmark.data.dataset import Dataset
from benchmark.data.files import ImageFile
from benchmark.data.pascal_text import read_pascal_text
from benchmark.data.scenes import drawn_scenes
from benchmark.data.voc import read_voc
from benchmark.errors import MissingDataError, UserError, unknown_name
from benchmark.hashing import digest
from benchmark.progress import notice

_DRAWN = {"drawn:fit": 96, "drawn:test": 64}
_PASCAL_LAYOUTS = (("annotations", "pos"), ("Annotation", "PNGImages"))


def read_path(path: Path) -> Dataset:
    """Recognise the layout from the folder."""
    if path.is_file():
        return read_coco(path)
    if (path / "JPEGImages").is_dir():
        return read_voc(path)
    for labels, images in _PASCAL_LAYOUTS:
        if (path / images).is_dir():
            return read_pascal_text(path / labels, path / images)
    raise UserError(
        f"{path} is not a dataset. Name a COCO JSON file, or the folder that holds pos/ "
        "(INRIAPerson/Test), PNGImages/ (PennFudanPed) or JPEGImages/ (VOCdevkit/VOC2007)."
    )


def _campus(folder: Path, prefix: str) -> Dataset:
    both = read_path(folder)
    return replace(
        both, samples=[sample for sample in both.samples if sample.id.startswith(prefix)]
    )


# The name before the colon is the download that holds the folder.
_NAMED: dict[str, tuple[str, Callable[[Path], Dataset]]] = {
    "inria:train": ("Train", read_path),
    "inria:test": ("Test", read_path),
    "pennfudan:penn": ("", partial(_campus, prefix="Penn")),
    "pennfudan:fudan": ("", partial(_campus, prefix="Fudan")),
    "voc:2007-trainval": ("VOC2007", partial(read_voc, image_set="trainval")),
    "voc:2007-test": ("VOC2007", partial(read_voc, image_set="test")),
    "voc:2012-trainval": ("VOC2012", partial(read_voc, image_set="trainval")),
}


def open_source(source: str, root: Path) -> Dataset:
    if source in _DRAWN:
        return drawn_scenes(source, _DRAWN[source])
    path = _location(source, root)
    if source in _NAMED:
        if not path.is_dir():
            raise _missing(source, path, root)
        dataset = _NAMED[source][1](path)
    elif path.exists():
        dataset = read_path(path)
    else:
        raise UserError(
            f"{source} does not exist. {unknown_name('dataset', source, [*_NAMED, *_DRAWN])}"
        )
    if not dataset.samples:
        raise UserError(f"{path} holds no labelled images for {source}.")
    for problem in dataset.problems:
        notice(problem)
    return replace(dataset, name=source if source in _NAMED else path.name)


def source_stamp(source: str, root: Path) -> str:
    """Changes whenever one of the source's files does, and reads none of them."""
    if source in _DRAWN:
        return source
    path = _location(source, root)
    if path.is_file():
        pictures = (sample.picture for sample in read_path(path).samples)
        files = [path, *(picture.path for picture in pictures if isinstance(picture, ImageFile))]
    else:
        files = [
            Path(folder, name)
            for folder, _, names in os.walk(path, followlinks=True)
            for name in names
        ]
    stats = ((str(file), file.stat()) for file in files if file.exists())
    return digest(sorted((name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats))


def _location(source: str, root: Path) -> Path:
    if source not in _NAMED:
        return Path(source).resolve()
    return root.resolve() / DOWNLOADS[source.partition(":")[0]].folder / _NAMED[source][0]


def _missing(source: str, path: Path, root: Path) -> MissingDataError:
    name = source.partition(":")[0]
    download = DOWNLOADS[name]
    return MissingDataError(
        f"{source} is not at {path}.\nRun `patchbench data fetch {name}` (it downloads "
        f"{download.archives[0].url}), put your copy at {root / download.folder}, "
        "or name the folder that holds it with --data-root.",
        f"It needs {source}: `patchbench data fetch {name}`.",
    )

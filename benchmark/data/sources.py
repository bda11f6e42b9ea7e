"""From a name such as `inria:train`, or a path, to a dataset."""

import os
from dataclasses import replace
from pathlib import Path

from patchbench.benchmark.config.catalogue import DOWNLOADS
from patchbench.benchmark.core.errors import MissingDataError, UserError, unknown_name
from patchbench.benchmark.core.hashing import files_stamp
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.formats.paths import exists, files_of, read_path
from patchbench.benchmark.data.scenes import drawn_scenes

_DRAWN = {"drawn:fit": 96, "drawn:test": 64}
_SHOWN_PROBLEMS = 5

# Each has a path in the download that is named before the colon, and the start of its ids.
_NAMED = {
    "inria:train": ("Train", ""),
    "inria:test": ("Test", ""),
    "pennfudan:penn": ("", "Penn"),
    "pennfudan:fudan": ("", "Fudan"),
    "voc:2007-trainval": ("VOC2007/ImageSets/Main/trainval.txt", ""),
    "voc:2007-test": ("VOC2007/ImageSets/Main/test.txt", ""),
    "voc:2012-trainval": ("VOC2012/ImageSets/Main/trainval.txt", ""),
}


def open_source(source: str, root: Path, unlabelled: bool = False) -> Dataset:
    """With `unlabelled`, images that have no labels are no error."""
    if source in _DRAWN:
        return drawn_scenes(source, _DRAWN[source])
    path = _location(source, root)
    if not exists(path):
        if source in _NAMED:
            raise _missing(source, path, root)
        raise UserError(
            f"{source} does not exist. {unknown_name('dataset', source, [*_NAMED, *_DRAWN])}"
        )
    dataset = read_path(path, unlabelled)
    prefix = _NAMED[source][1] if source in _NAMED else ""
    samples = [sample for sample in dataset.samples if sample.id.startswith(prefix)]
    if not samples:
        raise UserError(f"{path} holds no labelled images for {source}.")
    for problem in dataset.problems[:_SHOWN_PROBLEMS]:
        notice(problem)
    if len(dataset.problems) > _SHOWN_PROBLEMS:
        notice(f"`patchbench data inspect` lists all {len(dataset.problems)} problems of {path}.")
    return replace(dataset, name=source if source in _NAMED else path.name, samples=samples)


def source_stamp(source: str, root: Path) -> str:
    """Changes whenever one of the source's files does."""
    path = _location(source, root)
    if source in _DRAWN or not exists(path):
        return source
    if source not in _NAMED:
        return files_stamp(files_of(path))
    # A download is all of a piece, so nothing in it need be opened to know what counts.
    folder = path if path.is_dir() else path.parents[2]
    return files_stamp(
        Path(at, name) for at, _, names in os.walk(folder, followlinks=True) for name in names
    )


def _location(source: str, root: Path) -> Path:
    if source not in _NAMED:
        return Path(os.path.abspath(source))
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

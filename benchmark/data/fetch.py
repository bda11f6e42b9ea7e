"""Download a dataset, check it, and unpack it without touching files that are already there."""

import ftplib
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import pooch
from filelock import FileLock

from benchmark.catalogue import Archive, Download
from benchmark.errors import blaming
from benchmark.progress import notice


def fetch(download: Download, root: Path, mirror: str | None = None) -> Path:
    """`mirror` is the address of a folder that holds the archives under their usual names."""
    folder = root / download.folder
    for archive in download.archives:
        if _is_complete(archive, folder):
            continue
        name = archive.url.rpartition("/")[2]
        url = f"{mirror.rstrip('/')}/{name}" if mirror else archive.url
        root.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(root / f".{name}.lock"),
            tempfile.TemporaryDirectory(dir=root, prefix=".fetch-") as scratch,
        ):
            notice(f"Downloading {url}")
            cure = f"Cannot fetch {url}. Try --mirror, or unpack your own copy at {folder}.\nCause"
            with blaming(cure, *ftplib.all_errors, tarfile.TarError, zipfile.BadZipFile):
                pooch.get_logger().setLevel("WARNING")
                file = pooch.retrieve(url, archive.checksum, name, scratch, progressbar=True)
                _unpack(Path(file), Path(scratch))
                if not _is_complete(archive, Path(scratch, download.folder)):
                    raise ValueError(f"the archive does not hold a whole {download.folder}")
            _move_in(archive, Path(scratch, download.folder), folder)
    return folder


def _is_complete(archive: Archive, folder: Path) -> bool:
    return all(
        len(list(folder.glob(pattern))) >= count for pattern, count in archive.contents.items()
    )


def _unpack(file: Path, folder: Path) -> None:
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            zipped.extractall(folder)
    else:
        with tarfile.open(file) as tar:
            tar.extractall(folder, (member for member in tar if member.isfile()), filter="data")


def _move_in(archive: Archive, unpacked: Path, folder: Path) -> None:
    # The files that mark it complete go last, so that an interrupted move is done again.
    markers = {path for pattern in archive.contents for path in unpacked.glob(pattern)}
    for path in sorted(unpacked.rglob("*"), key=markers.__contains__):
        target = folder / path.relative_to(unpacked)
        if path.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)

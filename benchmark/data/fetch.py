"""Download a dataset, check it, and unpack it without touching files that are already there."""

import ftplib
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from contextlib import closing
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO
from urllib.parse import urlsplit

import pooch
from filelock import FileLock
from tqdm import tqdm

from patchbench.benchmark.config.catalogue import Archive, Download
from patchbench.benchmark.core.errors import as_user_error
from patchbench.benchmark.core.limits import ARCHIVE_BYTES, ARCHIVE_FILES
from patchbench.benchmark.core.progress import notice

_CHUNK_BYTES = 1 << 16
_TIMEOUT_SECONDS = 30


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
            advice = "A mirror must hold the official archive" if mirror else "Try --mirror"
            cure = f"Cannot fetch {url}. {advice}. Or unpack your own copy at {folder}.\nCause"
            with as_user_error(cure, *ftplib.all_errors, tarfile.TarError, zipfile.BadZipFile):
                pooch.get_logger().setLevel("WARNING")
                file = pooch.retrieve(url, archive.checksum, name, scratch, downloader=_download)
                _unpack(Path(file), Path(scratch))
                if not _is_complete(archive, Path(scratch, download.folder)):
                    raise ValueError(f"the archive does not hold a whole {download.folder}")
            _move_in(archive, Path(scratch, download.folder), folder)
    return folder


def _is_complete(archive: Archive, folder: Path) -> bool:
    return all(
        len(list(folder.glob(pattern))) >= count for pattern, count in archive.contents.items()
    )


def _download(url: str, path: str, _: object) -> None:
    with open(path, "wb") as file, _Progress(file) as bar:
        if not url.lower().startswith("ftp:"):
            pooch.HTTPDownloader(bar, _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)(url, file, None)
            return
        # pooch's FTP client ignores the bar that it is given, and so could not be stopped.
        place = urlsplit(url)
        with closing(ftplib.FTP(timeout=_TIMEOUT_SECONDS)) as ftp:
            ftp.connect(place.hostname or "", place.port or 21)
            ftp.login()
            ftp.retrbinary(f"RETR {place.path}", lambda chunk: bar.update(file.write(chunk)))


def _unpack(file: Path, folder: Path) -> None:
    if file.suffix == ".zip":
        with zipfile.ZipFile(file) as zipped:
            _check_sizes([member.file_size for member in zipped.infolist()])
            zipped.extractall(folder)
    else:
        with tarfile.open(file) as tar:
            _check_sizes(member.size for member in tar)
            tar.extractall(folder, (member for member in tar if member.isfile()), filter="data")


def _check_sizes(sizes: Iterable[int]) -> None:
    for count, total in enumerate(accumulate(sizes), 1):
        if count > ARCHIVE_FILES or total > ARCHIVE_BYTES:
            raise ValueError(
                f"it is over the limit of {ARCHIVE_BYTES >> 30} GiB or {ARCHIVE_FILES:,} files"
            )


class _Progress(tqdm):  # type: ignore[misc]
    """The bar is told of every chunk, so this is where a download can be stopped."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(unit="B", unit_scale=True, leave=False)
        self._file = file

    def __bool__(self) -> bool:
        return True

    def update(self, n: int = 1) -> None:
        _check_sizes([max(self.total or 0, self._file.tell())])
        super().update(n)


def _move_in(archive: Archive, unpacked: Path, folder: Path) -> None:
    # The files that mark it complete go last, so that an interrupted move is done again.
    markers = {path for pattern in archive.contents for path in unpacked.glob(pattern)}
    for path in sorted(unpacked.rglob("*"), key=markers.__contains__):
        target = folder / path.relative_to(unpacked)
        if path.is_file() and not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)

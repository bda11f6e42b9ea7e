"""The cache of costly work: one folder per artifact, named by all that decides it."""

import errno
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from pydantic_core import to_jsonable_python

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import digest, file_digest
from patchbench.benchmark.core.progress import notice

KEY_FILE = "key.json"
SUMS_FILE = "sums.json"
INPUTS_FILE = "inputs.json"
COMMANDS = ".commands"  # A locked file for each command that is running.


class NotStoredError(Exception):
    """A read-only store was asked for something that it does not hold."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder


@dataclass(frozen=True)
class Store:
    root: Path
    read_only: bool = False

    def path(self, kind: str, key: Mapping[str, object]) -> Path:
        """Where the artifact lies. The folder exists only once it is complete."""
        return self.root / kind / digest(key)

    def holds(self, kind: str, key: Mapping[str, object]) -> bool:
        return use_if_intact(self.path(kind, key))

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Within it, nothing is pruned."""
        folder = self.root / COMMANDS
        with ExitStack() as held:
            # A store that cannot be written cannot be pruned either.
            with suppress(OSError), FileLock(folder.with_suffix(".lock")):
                own = folder / f"{uuid.uuid4().hex}.lock"
                held.callback(own.unlink, missing_ok=True)
                held.enter_context(FileLock(own))
            yield

    def fetch(self, kind: str, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
        """Return the artifact's folder, after calling `make` to fill it if it is missing.

        `make` gets the same draft folder after an interruption, so it can resume from there.
        Hidden files in it are scratch, and are not kept.
        """
        folder = self.path(kind, key)
        if use_if_intact(folder):
            return folder
        if self.read_only:
            raise NotStoredError(folder)
        with self._locked(folder):
            if not is_intact(folder):  # Another process may have made it while we waited.
                if folder.exists():
                    notice(f"{folder} is damaged, so it is being made again.")
                    shutil.rmtree(folder)
                _fill(folder.with_suffix(".draft"), key, make).rename(folder)
        return folder

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(blocking=False)
        except Timeout:
            notice(f"Waiting for another process, which is making {folder}.")
            lock.acquire()
        except OSError as error:
            if error.errno in {errno.ENOSPC, errno.EDQUOT}:
                raise
            raise UserError(
                f"Cannot write to the store, {self.root}: {error.strerror}. "
                "Name a folder that can be written with --cache."
            ) from error
        try:
            yield
        finally:
            lock.release()


def use_if_intact(folder: Path) -> bool:
    """Whether the artifact is whole. If so, it counts as used now, for pruning."""
    if whole := is_intact(folder):
        with suppress(OSError):
            os.utime(folder)
    return whole


def is_intact(folder: Path) -> bool:
    try:
        return bool(json.loads((folder / SUMS_FILE).read_bytes()) == _sums(folder))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def contents(folder: Path) -> list[Path]:
    """What was made, without the store's own files, or those that file managers leave."""
    return [path for path in sorted(folder.glob("[!.]*")) if path.name not in {KEY_FILE, SUMS_FILE}]


def _sums(folder: Path) -> dict[str, str]:
    files = (file for path in contents(folder) for file in (path, *path.rglob("*")))
    return {f.relative_to(folder).as_posix(): file_digest(f) for f in files if f.is_file()}


def _fill(draft: Path, key: Mapping[str, object], make: Callable[[Path], object]) -> Path:
    draft.mkdir(exist_ok=True)
    make(draft)
    described = json.dumps(key, indent=1, default=to_jsonable_python)
    write_atomically(draft / KEY_FILE, described.encode())
    write_atomically(draft / SUMS_FILE, json.dumps(_sums(draft)).encode())
    for scratch in draft.glob(".*"):
        scratch.unlink()
    return draft


def write_atomically(path: Path, content: bytes) -> None:
    """Readers see the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with scratch.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        scratch.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            scratch.unlink()

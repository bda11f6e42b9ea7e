"""The cache of costly work: one folder per artifact, named by all that decides it."""

import json
import os
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic_core import to_jsonable_python

from benchmark.hashing import digest

KEY_FILE = "key.json"


class NotStoredError(Exception):
    """A read-only store was asked for something that it does not hold."""


@dataclass(frozen=True)
class Store:
    root: Path
    read_only: bool = False

    def path(self, kind: str, key: Mapping[str, object]) -> Path:
        """Where the artifact lies. The folder exists only once it is complete."""
        return self.root / kind / digest(key)

    def fetch(self, kind: str, key: Mapping[str, object], make: Callable[[Path], None]) -> Path:
        """Return the artifact's folder, after calling `make` to fill it if it is missing.

        `make` gets the same draft folder after an interruption, so it can resume from there.
        Hidden files in it are scratch, and are not kept.
        """
        folder = self.path(kind, key)
        if folder.is_dir():
            return folder
        if self.read_only:
            raise NotStoredError(folder)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.is_dir():  # Another process may have made it while we waited.
                draft = folder.with_suffix(".draft")
                draft.mkdir(exist_ok=True)
                make(draft)
                described = json.dumps(key, indent=1, default=to_jsonable_python)
                write_atomically(draft / KEY_FILE, described.encode())
                for scratch in draft.glob(".*"):
                    scratch.unlink()
                draft.rename(folder)
        return folder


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
    finally:
        scratch.unlink(missing_ok=True)

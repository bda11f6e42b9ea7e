"""Digests that identify settings and files, and the random streams named by them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from stat import S_ISREG

import numpy as np
from pydantic_core import to_jsonable_python

_LENGTH = 20


def digest(*parts: object) -> str:
    return bytes_digest(json.dumps(parts, sort_keys=True, default=to_jsonable_python).encode())


def bytes_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_LENGTH]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def files_stamp(paths: Iterable[Path]) -> str:
    """Changes whenever one of the files does, and reads none of them."""
    stamps = []
    for path in paths:
        with suppress(FileNotFoundError):
            if S_ISREG((s := path.stat()).st_mode):
                stamps.append((str(path), s.st_size, s.st_mtime_ns, s.st_ctime_ns))
    return digest(sorted(stamps))


def stream(*name: object) -> np.random.Generator:
    """Random numbers that depend on their name alone, not on what was drawn before."""
    return np.random.default_rng(int(digest(*name), 16))

"""What a store holds, and deleting from it. Only folders that the store made are touched."""

import re
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from patchbench.benchmark.core.errors import unknown_name
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.core.store import COMMANDS, SUMS_FILE

_NAME = re.compile(r"[0-9a-f]{20}(\.draft)?")
_DAY = 86400
_KINDS = "models", "patches", "attacks", "selections", "detections", "checks", "cells", "shortcuts"


@dataclass(frozen=True)
class Artifact:
    """One that is not `finished` is being made, or was interrupted and can resume."""

    folder: Path
    size: int
    idle_days: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def finished(self) -> bool:
        return not self.folder.suffix


def inventory(root: Path) -> list[Artifact]:
    return [
        Artifact(
            folder,
            sum(file.stat().st_size for file in folder.rglob("*")),
            (time.time() - folder.stat().st_mtime) / _DAY,
        )
        for folder in sorted(root.glob("*/*"))
        if _NAME.fullmatch(folder.name)
        and folder.is_dir()
        and (folder.suffix or (folder / SUMS_FILE).exists())
    ]


def prune(root: Path, idle_days: float, kinds: Collection[str] = ()) -> list[Artifact]:
    """Delete what has not been used for so long. A running command may yet need any of it."""
    known = dict.fromkeys([*_KINDS, *(folder.name for folder in sorted(root.glob("[!.]*/")))])
    for kind in kinds:
        if kind not in known:
            raise unknown_name("kind", kind, known)
    if not root.is_dir():
        return []
    with FileLock((root / COMMANDS).with_suffix(".lock")):  # No command starts meanwhile.
        if any(map(_is_held, (root / COMMANDS).glob("*.lock"))):
            notice("A running command is using the store. Prune it when that has ended.")
            return []
        idle = (artifact for artifact in inventory(root) if artifact.idle_days >= idle_days)
        deleted = [artifact for artifact in idle if not kinds or artifact.kind in kinds]
        for artifact in deleted:
            shutil.rmtree(artifact.folder)
            artifact.folder.with_suffix(".lock").unlink(missing_ok=True)
    return deleted


def _is_held(lock: Path) -> bool:
    """A command that was killed leaves its file, but not its lock."""
    try:
        FileLock(lock).acquire(blocking=False).lock.release()
    except Timeout:
        return True
    lock.unlink(missing_ok=True)
    return False

"""What a store holds, and deleting from it. Only folders that the store made are touched."""

import re
import shutil
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from benchmark.store import SUMS_FILE

_NAME = re.compile(r"[0-9a-f]{20}(\.draft)?")
_DAY = 86400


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
        and (folder.suffix or (folder / SUMS_FILE).exists() or folder.with_suffix(".lock").exists())
    ]


def prune(root: Path, idle_days: float, kinds: Collection[str] = ()) -> list[Artifact]:
    """Delete what has not been used for so long, unless a process is making it."""
    deleted = []
    for artifact in inventory(root):
        if artifact.idle_days >= idle_days and (not kinds or artifact.kind in kinds):
            try:
                with FileLock(artifact.folder.with_suffix(".lock"), blocking=False):
                    shutil.rmtree(artifact.folder)
            except Timeout:
                continue
            deleted.append(artifact)
    return deleted

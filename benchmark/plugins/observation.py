"""What a plugin is seen to depend on as it runs: the files that it reads, and its libraries."""

import linecache
import os
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, wraps
from itertools import product
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from patchbench.benchmark import OUR_FOLDERS
from patchbench.benchmark.core.hashing import digest, file_digest
from patchbench.benchmark.core.provenance import code_digest, source_digest

OBSERVER = "__observation__"  # The global by which each module of a plugin names its observation.

# What these open is their own affair, even when a plugin has called them.
_INTERMEDIARIES = (*OUR_FOLDERS, "<frozen importlib", linecache.__file__)
_SYSTEM = "/proc/", "/sys/", "/dev/", "/etc/"
# These open their files in compiled code, which Python's audit hook does not see.
_NATIVE_READERS = {
    "safetensors": "safe_open",
    "safetensors.torch": "safe_open",
    "safetensors.numpy": "safe_open",
    "torch.jit": "load",
    "cv2": "imread",
}


class Observation:
    """`reads` has a digest for each file, and `libraries` one for each library.

    Files that start with `own` count, though they lie among the libraries.
    """

    def __init__(self, own: str) -> None:
        self.reads: dict[str, str | None] = {}
        self.libraries: dict[str, str] = {}
        self.listeners: list[Callable[[str], None]] = []  # Told of each change to `reads`.
        self._own = own
        self._written: set[str] = set()
        _start_auditing()

    @property
    def contents(self) -> str:
        """A digest of all that was read, wherever it lay."""
        return digest(sorted({found for found in self.reads.values() if found}))

    def is_the_users(self, file: str) -> bool:
        return file.startswith(self._own) or _is_outside_libraries(file)

    def opened(self, file: str, to_write: bool) -> None:
        """A file that the plugin writes is a log or scratch, and no input."""
        if to_write:
            self._written.add(file)
            self.reads.pop(file, None)
            self._tell(file)
        elif file not in self.reads and file not in self._written:
            whole = os.path.abspath(file)
            if self.is_the_users(whole) and not whole.startswith(_SYSTEM):
                self.read(file, content_digest(file))

    def read(self, file: str, content: str | None) -> None:
        self.reads[file] = content
        self._tell(file)

    def _tell(self, file: str) -> None:
        for listener in self.listeners:
            listener(file)

    def imported(self, library: ModuleType) -> None:
        name, file = library.__name__, vars(library).get("__file__")
        top = name.partition(".")[0]
        if file and name not in self.libraries and top not in sys.stdlib_module_names:
            release = str(vars(sys.modules.get(top, library)).get("__version__"))
            self.libraries[name] = digest(release, _first_digest(file), code_digest(name))
        for module, reader in _NATIVE_READERS.items():
            if hasattr(sys.modules.get(module), reader):
                _announce_reads(module, reader)


def read_for_callers(files: Iterable[str]) -> None:
    """Tell any plugin that has called us of the files that we read for it."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = {frame.f_globals.get(OBSERVER) for frame in frames}
    for observation, file in product(filter(None, callers), filter(os.path.isfile, files)):
        observation.opened(file, to_write=False)


def content_digest(file: str) -> str | None:
    """None for a file that is not there, since its arrival may matter too."""
    with suppress(OSError):
        if file.endswith(".py"):
            with suppress(SyntaxError, ValueError):
                return source_digest(Path(file).read_bytes())
        if os.path.isfile(file):
            return file_digest(Path(file))
    return None


@cache
def _first_digest(file: str) -> str | None:
    """A library that is upgraded in mid-process goes on running as it was."""
    return file_digest(Path(file)) if os.path.isfile(file) else None


@cache
def _is_outside_libraries(file: str) -> bool:
    return os.path.isabs(file) and not file.startswith(_library_folders(*sys.path))


@cache
def _library_folders(*path: str) -> tuple[str, ...]:
    installed = (folder for folder in path if folder and any(Path(folder).glob("*.dist-info")))
    folders = sysconfig.get_path("stdlib"), *installed
    return (*OUR_FOLDERS, *(os.path.join(os.path.abspath(folder), "") for folder in folders))


@cache
def _start_auditing() -> None:
    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            _report(sys._getframe().f_back, arguments[0], arguments[2] & (os.O_WRONLY | os.O_RDWR))

    sys.addaudithook(audit)


@cache
def _announce_reads(module: str, name: str) -> None:
    reader: Callable[..., object] = pkgutil.resolve_name(f"{module}:{name}")

    @wraps(reader, updated=())
    def announced(*arguments: object, **named: object) -> object:
        _report(sys._getframe().f_back, next(iter((*arguments, *named.values())), None), False)
        return reader(*arguments, **named)

    setattr(sys.modules[module], name, announced)


def _report(frame: FrameType | None, file: object, to_write: bool) -> None:
    """Tell the plugin whose code is opening the file, directly or through a library."""
    while frame and isinstance(file, str | bytes | os.PathLike):
        if observation := frame.f_globals.get(OBSERVER):
            observation.opened(os.fsdecode(file), to_write)
            return
        if frame.f_code.co_filename.startswith(_INTERMEDIARIES):
            return
        frame = frame.f_back

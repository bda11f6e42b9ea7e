"""The failures that are reported to the user as a message, with no traceback."""

import errno
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.util import find_spec
from textwrap import shorten

from patchbench.benchmark import HOME, PRODUCT

_NOT_THE_USERS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *map(str, (HOME, PRODUCT / "leaderboard", PRODUCT / "patchbench")),
    "<",
)


class UserError(Exception):
    """A mistake in an option or a file. The message names it and gives the cure."""


class UnsupportedError(UserError):
    """A detector, a defense and an attack that cannot work together."""


class MissingDataError(UserError):
    """A named dataset that is not on this machine. `brief` says so in one short sentence."""

    def __init__(self, message: str, brief: str) -> None:
        super().__init__(message)
        self.brief = brief


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UserError:
    names = list(known)
    near = get_close_matches(name, names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    return UserError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


@contextmanager
def as_user_error(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint into one line that names the file or option at fault."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, RecursionError, *kinds)
    try:
        yield
    except caught as error:
        raise UserError(f"{subject}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    from pydantic import ValidationError

    if isinstance(error, ValidationError):
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return f"{place}: {first['msg']}" if place else first["msg"]
    if isinstance(error, UnicodeDecodeError):
        line = error.object.count(b"\n", 0, error.start) + 1
        return f"line {line} is not UTF-8 text. Save the file as UTF-8."
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    return getattr(error, "strerror", None) or shorten(str(error) or type(error).__name__, 400)


def require(extra: str, *modules: str) -> None:
    if not all(map(find_spec, modules)):
        raise UserError(
            f"This needs the {extra} extra. Run: pip install {' '.join(modules)} "
            f"(or pip install '.[{extra}]' in a checkout)"
        )


def explain(error: BaseException) -> str:
    """Any failure in a line or two. One in a user's code gets the line that raised it."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.errno in {errno.ENOSPC, errno.EDQUOT}:
        where = f" at {error.filename}" if error.filename else ""
        return (
            f"The disk is full{where}. Free some space (see `patchbench cache`) and run the "
            "command again. Finished work is kept."
        )
    kind = type(error).__name__
    if "MemoryError" in kind or "can't allocate memory" in str(error):
        return (
            "Out of memory. Lower `batch` or `image_size` in a suite file, or use another "
            "--device. Finished work is kept."
        )
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not frame.filename.startswith(_NOT_THE_USERS)]
    place = f"{theirs[-1].filename}, line {theirs[-1].lineno}: " if theirs else ""
    return f"{place}{kind}: {' '.join(str(error).split())}"

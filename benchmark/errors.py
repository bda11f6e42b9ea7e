"""The failures that are reported to the user as a message, with no traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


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
def blaming(subject: object, *kinds: type[Exception]) -> Iterator[None]:
    """Turn a library's complaint into one line that names the file or option at fault."""
    caught: tuple[type[Exception], ...] = (OSError, ValueError, *kinds)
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
    return getattr(error, "strerror", None) or str(error)

"""From what a spec names, in any of the forms that a user may write, to one object to call."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from patchbench.benchmark.config.options import arguments
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError, explain
from patchbench.benchmark.detectors.randomness import seeded

# What the harness itself passes to a function of each kind.
_GIVEN = {"detector": (), "defense": ("images",), "attack": ("candidates", "targets")}


def instantiate(target: Any, spec: Spec, kind: str) -> tuple[Any, dict[str, Any]]:
    """The object, and its options. A class gets those when it is made, and a function when it is
    called. A function that gives a detector is called at once."""
    given = _GIVEN[kind]
    options: dict[str, Any] = {}
    with _making(spec):
        if inspect.isclass(getattr(target, "func", target)):
            options = arguments(target, spec)
            return target(**options), options
        if inspect.isroutine(target) or isinstance(target, partial):
            if len(inspect.signature(target).parameters) < len(given):
                raise UserError(f"As a {kind}, {spec.name} must take {' and '.join(given)}.")
            options = arguments(target, spec, len(given))
            bound: Callable[..., object] = partial(target, **options)
            return bound if given else bound(), options
    if spec.options:
        raise UserError(f"{spec.name} is an object, so it takes no options. Name its class.")
    return target, options


@contextmanager
def _making(spec: Spec) -> Iterator[None]:
    """Seeded, so that a module made with random weights is the same one in every process."""
    try:
        with seeded("making"):
            yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"Cannot make {spec}.\n{explain(error)}") from error

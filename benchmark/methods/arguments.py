"""Say what was meant, when a user's code calls `fit_patch` wrongly."""

import inspect
from collections.abc import Callable, Sequence
from functools import wraps
from numbers import Integral

from torch import Tensor

from patchbench.benchmark.config.settings import Fitting
from patchbench.benchmark.core.errors import UserError, unknown_name
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.optim.losses import Objective
from patchbench.benchmark.optim.pixels import PatchModule

_PARAMETERS = "detector", "objective", "run", "start", "size"
_ALSO_CALLED = {
    "lr": "rate",
    "learning_rate": "rate",
    "batch_size": "batch",
    "iterations": "steps",
    "epochs": "steps",
    "max_iter": "steps",
    "loss": "objective",
    "model": "detector",
    "victim": "detector",
    "seed": "run",
    "init": "start",
    "patch": "start",
}


def explaining_keywords[**Given, Result](
    fit_patch: Callable[Given, Result],
) -> Callable[Given, Result]:
    @wraps(fit_patch)
    def call(*arguments: Given.args, **keywords: Given.kwargs) -> Result:
        for given in keywords:
            if given not in _PARAMETERS:
                raise _unknown(given)
        return fit_patch(*arguments, **keywords)

    return call


def _unknown(given: str) -> UserError:
    name = _ALSO_CALLED.get(given, given)
    if name in Fitting.model_fields:
        cure = f"context.with_fitting({name}=...).fit_patch(detector, objective)"
        return UserError(f"fit_patch takes no `{given}`. Write {cure}.")
    if name in _PARAMETERS:
        return UserError(f"fit_patch takes no `{given}`. It is called `{name}`.")
    return unknown_name("fit_patch argument", given, _PARAMETERS)


def check_fit(
    detector: object, objective: object, run: object, start: object, sizes: Sequence[object]
) -> None:
    several = detector if isinstance(detector, list | tuple) and detector else [detector]
    if wrong := [each for each in several if not isinstance(each, Detector)]:
        raise _mistake("detector", "a Detector, such as victim.defended", wrong[0])
    if not isinstance(objective, Objective):
        name = objective.__name__ if inspect.isfunction(objective) else "loss"
        raise _mistake("objective", f'patchbench.Objective("{name}", {name})', objective)
    if not isinstance(run, Integral):
        raise _mistake("run", "a whole number (a patch to begin from is `start`)", run)
    is_picture = isinstance(start, Tensor) and start.dim() == 3
    if not (is_picture or isinstance(start, PatchModule | None)):
        raise _mistake("start", "a tensor of 3 x H x W, or a patchbench.PatchModule", start)
    if unknown := [size for size in sizes if size not in (0, 1, 2)]:
        cure = "0 for far people, 1 for middle or 2 for near (the patch's side is `resolution`)"
        raise _mistake("size", cure, unknown[0])


def _mistake(parameter: str, wanted: str, given: object) -> UserError:
    shown = repr(given) if isinstance(given, int | str | None) else f"a {type(given).__name__}"
    return UserError(f"fit_patch: `{parameter}` must be {wanted}, and not {shown}.")

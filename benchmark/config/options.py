"""From the options on a command line to a callable's keyword arguments."""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from inspect import Parameter
from typing import Any

from pydantic import PydanticUserError, TypeAdapter

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import UserError, as_user_error, unknown_name


def arguments(target: Callable[..., object], spec: Spec, given: int = 0) -> dict[str, Any]:
    """Each option takes its annotation's type, or its default's. One at its default is left out.
    The harness itself passes the first `given` arguments."""
    signature = inspect.signature(target)
    with suppress(NameError):  # An annotation may name what is imported only for type checkers.
        signature = inspect.signature(target, eval_str=True)
    every = list(signature.parameters.values())
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in every)
    starred = Parameter.VAR_KEYWORD, Parameter.VAR_POSITIONAL
    parameters = {p.name: p for p in every[given:] if p.kind not in starred}
    values = {}
    for key, text in spec.options:
        if not (parameters or takes_any):
            raise UserError(f"{spec.name} takes no options.")
        if key not in parameters and not takes_any:
            raise unknown_name(f"{spec.name} option", key, parameters)
        with as_user_error(f"{spec.name}:{key}={text}", PydanticUserError):
            values[key] = _converted(text, parameters.get(key))
    for key, parameter in parameters.items():
        if parameter.default is Parameter.empty and key not in values:
            raise UserError(f"{spec.name} needs an option: {spec.name}:{key}=…")
    defaults = {key: repr(parameter.default) for key, parameter in parameters.items()}
    return {key: value for key, value in values.items() if repr(value) != defaults.get(key)}


def _converted(text: str, parameter: Parameter | None) -> object:
    annotation, default = (parameter.annotation, parameter.default) if parameter else (None, None)
    if annotation not in (Parameter.empty, None) and not isinstance(annotation, str):
        return TypeAdapter(annotation).validate_python(text)
    if isinstance(default, bool | float | str):
        return TypeAdapter(type(default)).validate_python(text)
    try:
        return json.loads(text)
    except ValueError:
        if isinstance(default, int):
            raise ValueError("expected a number") from None
        return text

"""Write the API reference from the docstrings: `make reference` puts it in docs/api.md."""

import inspect
import re
from collections.abc import Iterator
from typing import Any, get_type_hints

import patchbench

_HEAD = """# API reference

Everything here is `patchbench.NAME`. `make reference` writes this page from the docstrings.

Images are float RGB in [0, 1], with channels first. A box is left, top, right and bottom (xyxy),
in the image's pixels. See also [the glossary](glossary.md) and [plugins](plugins.md).
"""
_FUNCTIONS = "run", "load", "context", "known_patches"
# These are public to the harness, and of no use to a plugin.
_INTERNAL = {
    "Context": {"attacked", "fetch", "find_patch", "fitting_key", "missing", "position"},
    "Defense": {"needs", "version"},
    "Attack": {"needs"},
    "Detector": {"members", "inconsistency", "family", "depends_on", "frozen", "speed_up"},
    "Trainable": {"stored_as", "replays"},
    "Differentiable": {"split"},
    "Patches": {"accepted"},
    "PerImageAttack": {"key", "afresh"},
    "PixelPatch": {"alpha"},
    "SeenImage": {"__init__"},
    "Preprocessed": {"split", "members"},
    "Scoring": {"in_format_1"},
}
_PLAIN = bool | int | float | str | None
_MODULE_PATH = re.compile(r"\b(?:[a-z_]+\.)+(?=[A-Za-z_]+\b(?!\.))")


def render() -> str:
    names = [*_FUNCTIONS, *patchbench._EXPORTS]
    index = ", ".join(f"[{name}](#{name.lower()})" for name in names[len(_FUNCTIONS) :])
    parts = (part for name in names for part in _entry(name, getattr(patchbench, name)))
    return "\n\n".join([_HEAD + f"\n{index}", *filter(None, parts)]) + "\n"


def _entry(name: str, thing: Any) -> Iterator[str]:
    if not inspect.isclass(thing):
        yield from (f"## {name}()", _code(f"{name}{_signature(thing)}"), _doc(thing))
        return
    hidden = _INTERNAL.get(name, set())
    bases = [base.__name__ for base in thing.__bases__ if base.__name__ in patchbench.__all__]
    # What it has from a class of ours with no entry is shown here.
    unlisted = (
        b for b in thing.__bases__ if b.__name__ not in bases and "patchbench" in b.__module__
    )
    classes = [*unlisted, thing]
    own = {member: value for each in classes for member, value in vars(each).items()}
    fields = [field for each in classes for field in inspect.get_annotations(each)]
    lines = [f"class {name}" + f"({', '.join(bases)})" * bool(bases) + ":"]
    for field in fields:
        if not field.startswith("_") and field not in hidden:
            kind = _short(inspect.formatannotation(get_type_hints(thing)[field]))
            default = own.get(field, ...)
            lines.append(f"    {field}: {kind}" + f" = {default!r}" * isinstance(default, _PLAIN))
    if "__init__" in own.keys() - hidden and len(lines) == 1:
        lines.append(f"    def __init__{_signature(own['__init__'])}")
    yield from (f"## {name}", _code("\n".join(lines).removesuffix(":")), _doc(thing))
    for member, value in own.items():
        function = getattr(value, "fget", None) or getattr(value, "func", None)
        is_property, function = function is not None, function or getattr(value, "__func__", value)
        if member.startswith("_") or member in hidden or not inspect.isfunction(function):
            continue
        if function.__doc__:
            signature = _signature(function)
            shown = f": {signature.rpartition(' -> ')[2]}" if is_property else signature
            yield f"**`{name}.{member}{shown}`**\n\n{_doc(function)}"


def _signature(function: Any) -> str:
    return re.sub(r"^\((self|cls)(, )?", "(", _short(str(inspect.signature(function))))


def _short(annotation: str) -> str:
    """Without the paths of modules, or the quotes of forward references."""
    unquoted = re.sub(r"'((?:pd\.)?[A-Z]\w+)'", r"\1", annotation)
    plain = _MODULE_PATH.sub("", unquoted).replace("~", "")
    return re.sub(r"Optional\[(\w+)]", r"\1 | None", re.sub(r"= \w+\([^()]*\)", "= ...", plain))


def _doc(thing: Any) -> str:
    return inspect.cleandoc(thing.__doc__ or "")


def _code(text: str) -> str:
    return f"```python\n{text}\n```"


if __name__ == "__main__":
    print(render(), end="")

"""What the user types to name something: `jpeg:quality=30`, `mine.py:blur:radius=2`, `lgs+jpeg`."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from benchmark.errors import UserError

# A comma starts a new name, unless what follows it is another `option=`.
BETWEEN_SPECS = re.compile(r",(?!\s*\w+=)")
_BETWEEN_OPTIONS = re.compile(r",(?=\s*\w+=)")
_PLUGIN = re.compile(r"(?P<file>[^=]*?\.py)(?::(?P<member>\w+)(?![\w=]))?(?=[:,+]|$)")
# A plus stacks, unless it is a part of a number or of a file's name.
_BETWEEN_LAYERS = re.compile(r"\+(?=\s*[^\W\d][\w-]*\s*(?:[:+]|$)|[^=+]*\.py(?:[:+]|$))")


@dataclass(frozen=True)
class Spec:
    """A stack has `layers`, and no options of its own."""

    name: str
    options: tuple[tuple[str, str], ...] = ()
    layers: tuple["Spec", ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Spec":
        text = text.strip()
        plugin = _PLUGIN.match(text)
        name = plugin[0] if plugin else text.partition(":")[0]
        rest = text[len(name) + 1 :]
        options: dict[str, str] = {}
        for item in _BETWEEN_OPTIONS.split(rest) if rest.strip() else ():
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in options:
                raise UserError(f"In {text!r}: give each option once, as name:option=value.")
            options[key] = value
        return cls(name.strip(), tuple(sorted(options.items())))

    @classmethod
    def parse_stack(cls, text: str) -> "Spec":
        layers = tuple(map(cls.parse, _layer_texts(text.strip())))
        return layers[0] if len(layers) == 1 else cls("+".join(map(str, layers)), (), layers)

    @property
    def parts(self) -> tuple["Spec", ...]:
        return self.layers or (self,)

    @property
    def plugin(self) -> tuple[str, str | None] | None:
        """The file, and the name in it, of a `FILE.py:NAME`."""
        match = None if self.layers else _PLUGIN.fullmatch(self.name)
        return (match["file"], match["member"]) if match else None

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options)
        return f"{self.name}:{options}" if options else self.name


def _layer_texts(text: str) -> Iterator[str]:
    plugin = _PLUGIN.match(text)
    start = plugin.end() if plugin and os.path.isfile(plugin["file"]) else 0
    if plus := _BETWEEN_LAYERS.search(text, start):
        yield text[: plus.start()]
        yield from _layer_texts(text[plus.end() :].strip())
    else:
        yield text

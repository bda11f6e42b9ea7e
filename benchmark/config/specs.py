"""What the user types to name something: `jpeg:quality=30`, `mine.py:blur:radius=2`, `lgs+jpeg`.

Single quotes keep a file or a value whole: `'a,b/mine.py':blur`, `patch:path='a,b/mine.png'`.
Double quotes would not do, since a value in those is a JSON string.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product

from patchbench.benchmark.core.errors import UserError

# Quotes count only round a whole file or value, so `bob's/mine.py` needs none.
_QUOTED = re.compile(r"(?<![^=,+])\s*'(?P<inside>(?:[^']|'')*)'(?=\s*(?:[:,+]|\Z))")
_MEMBER = r"(?::(?P<member>\w+)(?![\w=]))?"
_QUOTED_NAME = re.compile(_QUOTED.pattern + _MEMBER)
# An = before any colon, bar a drive's, cannot be an option's, so it is a part of the file.
_PLUGIN = re.compile(rf"(?P<file>(?:[^=]*?|(?:[A-Za-z]:[\\/])?[^:=]*=.*?)\.py){_MEMBER}(?=[:,+]|$)")
_PLUGIN_NAME = re.compile(rf"(?P<file>.*\.py){_MEMBER}", re.DOTALL)
# A plus stacks, unless it is a part of a number or of a file's name.
_BETWEEN_LAYERS = re.compile(r"\+(?=\s*[^\W\d][\w-]*\s*(?:[:+]|$)|[^=+]*\.py(?:[:+]|$))")
_MISREAD_FILE = re.compile(r"[,=+]|\.py:|^[\s']")
_MISREAD_VALUE = re.compile(rf",|{_BETWEEN_LAYERS.pattern}|^[\s']|\s$|[=+]\s*'")


def _masked(text: str) -> str:
    """The text with what is quoted made one word, of the same length."""
    return _QUOTED.sub(lambda quoted: "_" * len(quoted[0]), text)


@dataclass(frozen=True)
class _Comma:
    pattern: str

    def split(self, text: str) -> list[str]:
        cuts = [-1, *(comma.start() for comma in re.finditer(self.pattern, _masked(text)))]
        return [text[start + 1 : end] for start, end in zip(cuts, [*cuts[1:], None], strict=True)]


# A comma starts a new name, unless what follows it is another `option=`.
BETWEEN_SPECS = _Comma(r",(?!\s*\w+=)")
OTHER_VALUE = "\0"  # Joins an option's values until `each_setting` parts them. No argument has it.
_BETWEEN_OPTIONS = _Comma(r",(?=\s*\w+=)")


@dataclass(frozen=True)
class Spec:
    """A stack has `layers`, and no options of its own.

    `bare` has the name and the values that needed no quotes where they were typed. They get none
    when written, though a list or a stack might split them.
    """

    name: str
    options: tuple[tuple[str, str], ...] = ()
    layers: tuple["Spec", ...] = ()
    bare: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    @classmethod
    def parse(cls, text: str) -> "Spec":
        text = text.strip()
        if quoted := _QUOTED_NAME.match(text):
            typed = quoted[0]
            name = quoted["inside"].replace("''", "'") + typed.rpartition("'")[2]
        else:
            plugin = _PLUGIN.match(text)
            typed = plugin[0] if plugin else text.partition(":")[0]
            name = typed.strip()
        rest = text[len(typed) + 1 :]
        values: dict[str, str] = {}
        for item in _BETWEEN_OPTIONS.split(rest) if rest.strip() else ():
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in values:
                raise UserError(
                    f"In {text!r}: give each option once, as name:option=value. "
                    "Put a path that has , = + or : in 'single quotes'."
                )
            values[key] = value
        options = tuple(sorted((key, _unquoted(value)) for key, value in values.items()))
        # Moved to the end, a value with a plus may become a stack.
        moved = list(values) != sorted(values)
        bare = [name, *(v for v in values.values() if not (moved and _BETWEEN_LAYERS.search(v)))]
        return cls(name, options, bare=frozenset(bare if _masked(text) == text else ()))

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
        match = None if self.layers else _PLUGIN_NAME.fullmatch(self.name)
        return (match["file"], match["member"]) if match else None

    @property
    def heading(self) -> str:
        """For a reader: files by their names alone."""
        options = ",".join(f"{key}={_pathless(value)}" for key, value in self.options)
        name = re.split(r"[/\\]", self.name)[-1]
        return f"{name}:{options}" if options else name

    def each_setting(self) -> list["Spec"]:
        """One for each way to choose among its options' values."""
        if self.layers:
            stacks = product(*(layer.each_setting() for layer in self.layers))
            return [Spec("+".join(map(str, layers)), (), layers) for layers in stacks]
        choices = ([(key, one) for one in value.split(OTHER_VALUE)] for key, value in self.options)
        return [replace(self, options=options) for options in product(*choices)]

    def __str__(self) -> str:
        name = self.name
        if self.plugin and name not in self.bare:
            file = self.plugin[0]
            name = _written(file, _MISREAD_FILE) + name.removeprefix(file)
        options = ",".join(
            f"{key}={value if value in self.bare else _written(value, _MISREAD_VALUE)}"
            for key, value in self.options
        )
        return f"{name}:{options}" if options else name


def _pathless(value: str) -> str:
    """A value may itself name detectors, each with files of its own."""
    is_spec = re.search(r":\w+=|\.py\b", value)
    return (
        re.sub(
            r"(?:(?<=[=+])|^)(?:[A-Za-z]:)?[^=+,:]*[/\\]" if is_spec else r"(?s).*[/\\]",
            "",
            value.rstrip("/\\"),
        )
        or value
    )


def _written(text: str, misread: re.Pattern[str]) -> str:
    return "'{}'".format(text.replace("'", "''")) if misread.search(text) else text


def _unquoted(text: str) -> str:
    quoted = _QUOTED.fullmatch(text)
    return quoted["inside"].replace("''", "'") if quoted else text


def _layer_texts(text: str) -> Iterator[str]:
    plugin = _PLUGIN.match(text)
    start = plugin.end() if plugin and os.path.isfile(plugin["file"]) else 0
    if plus := _BETWEEN_LAYERS.search(_masked(text), start):
        yield text[: plus.start()]
        yield from _layer_texts(text[plus.end() :].strip())
    else:
        yield text

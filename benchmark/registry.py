"""Names with options, such as `whitebox:objective=cls`, and the code that they stand for."""

import inspect
import pkgutil
import re
from dataclasses import dataclass
from typing import Any

from benchmark.errors import UserError, blaming, unknown_name

# A comma starts a new name, unless what follows it is another `option=`.
_BETWEEN_SPECS = re.compile(r",(?!\s*\w+=)")
_BETWEEN_OPTIONS = re.compile(r",(?=\s*\w+=)")


@dataclass(frozen=True)
class Spec:
    name: str
    options: tuple[tuple[str, str], ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Spec":
        name, _, rest = text.partition(":")
        options: dict[str, str] = {}
        for item in _BETWEEN_OPTIONS.split(rest) if rest.strip() else ():
            key, equals, value = (part.strip() for part in item.partition("="))
            if not equals or key in options:
                raise UserError(f"In {text!r}: give each option once, as name:option=value.")
            options[key] = value
        return cls(name.strip(), tuple(sorted(options.items())))

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options)
        return f"{self.name}:{options}" if options else self.name


@dataclass(frozen=True)
class Entry:
    """`target` is `module:attribute`, imported on first use. `all` leaves out an entry
    that needs options, or long training of its own."""

    target: str
    help: str
    in_all: bool = True


@dataclass(frozen=True)
class Registry:
    kind: str
    entries: dict[str, Entry]

    def parse(self, text: str) -> Spec:
        spec = Spec.parse(text)
        if spec.name not in self.entries:
            raise unknown_name(self.kind, spec.name, self.entries)
        return spec

    def select(self, values: tuple[str, ...]) -> list[Spec]:
        """Expand repeated options, comma lists and `all`, keeping the first of any repeats."""
        everything = [name for name, entry in self.entries.items() if entry.in_all]
        texts = [text.strip() for value in values for text in _BETWEEN_SPECS.split(value)]
        names = [name for text in texts for name in (everything if text == "all" else [text])]
        return list(dict.fromkeys(map(self.parse, names)))

    def create(self, spec: Spec) -> Any:
        """Call the entry with its options, converted to the types that it declares."""
        from pydantic import TypeAdapter

        factory = pkgutil.resolve_name(self.entries[spec.name].target)
        parameters = inspect.signature(factory).parameters
        options = {}
        for key, value in spec.options:
            if not parameters:
                raise UserError(f"The {self.kind} {spec.name!r} takes no options.")
            if key not in parameters:
                raise unknown_name(f"{spec.name} option", key, parameters)
            with blaming(f"{spec.name}:{key}={value}"):
                options[key] = TypeAdapter(parameters[key].annotation).validate_python(value)
        for key, parameter in parameters.items():
            if parameter.default is parameter.empty and key not in options:
                raise UserError(
                    f"The {self.kind} {spec.name!r} needs an option: {spec.name}:{key}=…"
                )
        return factory(**options)

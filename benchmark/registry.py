"""What can be named: built-ins, installed plugins, dropped-in files and `FILE.py:NAME`."""

import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from benchmark import PRODUCT
from benchmark.errors import UserError, blaming, unknown_name
from benchmark.specs import BETWEEN_SPECS, Spec

if TYPE_CHECKING:
    from benchmark.plugin_files import PluginFile


@dataclass(frozen=True)
class Entry:
    """`target` is `module:attribute` or a file, imported on first use. `all` leaves out an
    entry that needs options, or long training of its own."""

    target: str
    help: str
    in_all: bool = True


@dataclass(frozen=True)
class Registry:
    """`groups` are names for several entries. `pinned` has plugins' files, by name."""

    kind: str
    built_in: dict[str, Entry]
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stacks: bool = False
    pinned: Mapping[str, "PluginFile"] = field(default_factory=dict)

    @property
    def entries(self) -> dict[str, Entry]:
        """A built-in keeps its name, whatever else claims it."""
        others = self._installed | self._dropped_in(Path.cwd()) | self._dropped_in(PRODUCT)
        return self.built_in | {n: e for n, e in others.items() if n not in self.built_in}

    def parse(self, text: str) -> Spec:
        spec = Spec.parse_stack(text) if self.stacks else Spec.parse(text)
        for part in spec.parts:
            if part.plugin and not os.path.isfile(part.plugin[0]) and part.name not in self.pinned:
                raise UserError(f"There is no file {part.plugin[0]} in {Path.cwd()}.")
            if not (part.plugin or self._entry(part) or part.name in self.pinned):
                raise unknown_name(self.kind, part.name, [*self.entries, *self.groups])
        return spec

    def select(self, values: Iterable[str]) -> list[Spec]:
        """Expand repeated options, comma lists, groups and `all`, keeping the first of repeats."""
        names: list[str] = []
        for text in (text.strip() for value in values for text in BETWEEN_SPECS.split(value)):
            if text == "all":
                names += [name for name, entry in self.entries.items() if entry.in_all]
            else:
                names += self.groups.get(text, [text])
        return list(dict.fromkeys(map(self.parse, names)))

    def source(self, spec: Spec) -> "PluginFile | None":
        """The file of anything that is not built in."""
        if spec.name in self.built_in:
            return None
        if spec.name in self.pinned:
            return self.pinned[spec.name]
        from benchmark.plugin_files import PluginFile

        file = spec.plugin[0] if spec.plugin else self.entries[spec.name].target
        if not file.endswith(".py"):
            with blaming(f"The installed {self.kind} {spec.name}", ImportError):
                module = find_spec(file.partition(":")[0])
                if module is None or module.origin is None:
                    raise ImportError(f"there is no module for its entry point, {file}")
            file = module.origin
        return PluginFile(Path(file).resolve(), Path.cwd())

    def key(self, spec: Spec) -> list[object]:
        """All that decides what `spec` does, besides our own code. It holds no file's name."""
        return [
            [
                self.source_digest(part) or part.name,
                [(option, _content(value) or value) for option, value in part.options],
            ]
            for part in spec.parts
        ]

    def source_digest(self, spec: Spec) -> str:
        source = self.source(spec)
        return f"{source.digest}:{self._member(spec)}" if source else ""

    def resolve(self, spec: Spec) -> Any:
        """The function, class or object that `spec` names."""
        source, entry = self.source(spec), self._entry(spec)
        if entry and not entry.target.endswith(".py"):
            return pkgutil.resolve_name(entry.target)
        assert source
        return _pick(source.load(), self._member(spec), source.path)

    def _member(self, spec: Spec) -> str | None:
        entry = self._entry(spec)
        if entry and not entry.target.endswith(".py"):
            return entry.target
        return spec.plugin[1] if spec.plugin else None

    def _entry(self, spec: Spec) -> Entry | None:
        return None if spec.plugin else self.built_in.get(spec.name) or self.entries.get(spec.name)

    @property
    def _installed(self) -> dict[str, Entry]:
        from importlib.metadata import entry_points

        return {
            point.name: Entry(point.value, f"Installed: {point.value}", in_all=False)
            for point in entry_points(group=f"patchbench.{self.kind}s")
        }

    def _dropped_in(self, root: Path) -> dict[str, Entry]:
        """Beside ours, such a file is in `all`. In the working folder it may be anything."""
        ours = {re.split(r"[.:]", entry.target)[-2] for entry in self.built_in.values()}
        return {
            file.stem: Entry(str(file), f"From {file}", in_all=root == PRODUCT)
            for file in sorted((root / f"{self.kind}s").glob("[!_.]*.py"))
            if root.resolve() != PRODUCT or file.stem not in ours
        }


def _pick(module: ModuleType, member: str | None, path: Path) -> Any:
    """With no name given: the one thing that the file defines, or the one named after it."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    defined = [
        n for n, value in public.items() if getattr(value, "__module__", "") == module.__name__
    ]
    if member:
        if not hasattr(module, member):
            raise UserError(f"In {path.name}: {unknown_name('name', member, defined)}")
        return getattr(module, member)
    namesakes = [
        n for n in defined if n.lower().replace("_", "") == path.stem.lower().replace("_", "")
    ]
    methods = [n for n in defined if hasattr(public[n], "build") or hasattr(public[n], "fit")]
    for names in (namesakes, methods, defined):
        if len(names) == 1:
            return public[names[0]]
    raise UserError(
        f"{path} defines {', '.join(defined) or 'no function or class'}. "
        f"Name one, as {path.name}:NAME."
    )


def _content(option: str) -> object:
    """An option may name a file or a folder, and then what is there counts."""
    from benchmark.hashing import file_digest, files_stamp

    if os.path.isdir(option):
        return files_stamp(Path(option).resolve().rglob("*"))
    return file_digest(Path(option)) if os.path.isfile(option) else None

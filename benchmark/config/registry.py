"""What can be named: built-ins, installed plugins, dropped-in files and `FILE.py:NAME`."""

import ast
import os
import pkgutil
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from importlib.util import find_spec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from patchbench.benchmark import PRODUCT
from patchbench.benchmark.config.specs import BETWEEN_SPECS, OTHER_VALUE, Spec
from patchbench.benchmark.core.errors import UserError, as_user_error, unknown_name

_BUILT_IN = "builtin."
_MISSPELT = 0.75  # A word that is this like a name is taken for it.


@dataclass(frozen=True)
class Paper:
    """`departure` says how ours differs from the authors' method, if it does."""

    citation: str
    address: str
    departure: str = ""


@dataclass(frozen=True)
class Entry:
    """`target` is `module:attribute` or a file, imported on first use. `all` leaves out an
    entry that needs options, or long training of its own. What a `remote` entry gives can change
    though nothing on this machine has."""

    target: str
    help: str
    in_all: bool = True
    remote: bool = False
    paper: Paper | None = None

    @property
    def summary(self) -> str:
        """The first sentence of `help`, which leaves out its options."""
        return self.help.partition(". ")[0].removesuffix(".") + "."


@dataclass(eq=False)
class PluginFile:
    """It imports from its own folder, from above its package if it is in one, and from `home`,
    where the command was run. An installed plugin has a `module` name.

    `sources` keeps each Python file as it was first read, so that an edit does not disturb a run
    that has begun. `reads` has every file that it has read. `mirror` stands for the root of the
    file system on a machine that lacks `path`.
    """

    path: Path
    home: Path
    module: str | None = None
    mirror: Path | None = None
    sources: dict[str, bytes] = field(default_factory=dict)
    reads: set[str] = field(default_factory=set)
    last_import: Any = None


@dataclass(frozen=True)
class Registry:
    """`groups` are names for several entries. `pinned` has plugins' files, by name."""

    kind: str
    built_in: dict[str, Entry]
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    stacks: bool = False
    pinned: Mapping[str, PluginFile] = field(default_factory=dict)

    @property
    def entries(self) -> dict[str, Entry]:
        return self.built_in | {n: e for n, e in self._users.items() if n not in self.built_in}

    def parse(self, text: str, typed: bool = True) -> Spec:
        """A name that the user has `typed` must not be both a built-in's and a plugin's."""
        spec = Spec.parse_stack(text) if self.stacks else Spec.parse(text)
        parts = tuple(self._known(part, typed) for part in spec.parts)
        return Spec("+".join(map(str, parts)), (), parts) if spec.layers else parts[0]

    def select(self, values: Iterable[str]) -> list[Spec]:
        """Expand repeated options, comma lists, groups and `all`, keeping the first of repeats.
        An option with several values, as in `jpeg:quality=30,50`, gives a spec for each."""
        specs: list[Spec] = []
        for text in (text for value in values for text in self._listed(value)):
            if text == "all":
                specs += [Spec(name) for name, entry in self.entries.items() if entry.in_all]
            elif text in self.groups:
                specs += map(Spec, self.groups[text])
            else:
                specs += self.parse(text).each_setting()
        return list(dict.fromkeys(specs))

    def description(self, spec: Spec) -> str:
        """For a plugin, the first line of its docstring. None of its code runs."""

        def describe(part: Spec) -> str:
            if part.name in self.built_in:
                return self.built_in[part.name].summary
            module = ast.parse(self.source(part).path.read_bytes())
            wanted = part.plugin and part.plugin[1]
            named = [n for n in module.body if isinstance(n, ast.ClassDef | ast.FunctionDef)]
            built = [n for n in named if "build" in {getattr(m, "name", "") for m in n.body}]
            picked = [n for n in named if n.name == wanted] or built or named[: len(named) == 1]
            texts = filter(None, (ast.get_docstring(node) for node in (*picked[:1], module)))
            return next(texts, "").partition("\n")[0]

        if all(part.name in self.built_in for part in spec.parts):
            return ""
        with suppress(OSError, SyntaxError, ValueError):  # It has changed since it ran.
            return " ".join(filter(None, map(describe, spec.parts)))
        return ""

    def source(self, spec: Spec) -> PluginFile:
        """The file of something that is not built in."""
        if spec.name in self.pinned:
            return self.pinned[spec.name]
        target = spec.plugin[0] if spec.plugin else self.entries[spec.name].target
        if target.endswith(".py"):
            return PluginFile(Path(target).resolve(), Path.cwd())
        with as_user_error(f"The installed {self.kind} {spec.name}", ImportError):
            module = find_spec(target.partition(":")[0])
            if module is None or module.origin is None:
                raise ImportError(f"there is no module for its entry point, {target}")
        return PluginFile(Path(module.origin), Path.cwd(), module.name)

    def member(self, spec: Spec, module: ModuleType) -> tuple[str, Any]:
        """The name and the value of what a plugin's `spec` picks from its module."""
        source = self.source(spec)
        if source.module and (name := self.entries[spec.name].target.partition(":")[2]):
            return name, attrgetter(name)(module)
        name = _pick(module, spec.plugin[1] if spec.plugin else None, source.path)
        return name, getattr(module, name)

    def resolve(self, spec: Spec) -> Any:
        """The function or class of a built-in."""
        return pkgutil.resolve_name(self.built_in[spec.name].target)

    def is_static(self, spec: Spec) -> bool:
        """Whether our code and `key` decide all that it does, so that it need not run to tell."""
        entries = (self.built_in.get(part.name) for part in spec.parts)
        return all(entry and not entry.remote for entry in entries)

    def key(self, spec: Spec) -> list[object]:
        """Its names and options, with the content of each file that an option names."""
        return [
            [part.name, [(name, option_content(value) or value) for name, value in part.options]]
            for part in spec.parts
        ]

    def _listed(self, value: str) -> list[str]:
        """Each spec of a comma list. What follows an option and can be no name is another value."""
        texts: list[str] = []
        for text in (text.strip() for text in BETWEEN_SPECS.split(value)):
            if texts and self._is_value(text, after=texts[-1]):
                texts[-1] += OTHER_VALUE + text
            else:
                texts.append(text)
        return texts

    def _is_value(self, text: str, after: str) -> bool:
        if not Spec.parse_stack(after).parts[-1].options:
            return False
        word = re.split(r"[,+]", text)[0]
        one_path = os.path.exists(f"{after.rpartition('=')[2]},{word}")
        is_name = get_close_matches(word, [*self.entries, *self.groups, "all"], cutoff=_MISSPELT)
        return bool(word) and not (one_path or is_name or re.search(r":|\.py\b|^builtin\.", word))

    def _known(self, spec: Spec, typed: bool) -> Spec:
        name = spec.name.removeprefix(_BUILT_IN)
        if name in self.built_in:
            if typed and name == spec.name and (rival := self._users.get(name)):
                raise UserError(
                    f"{name} names both a built-in {self.kind} and {rival.target}. For the "
                    f"first, write {_BUILT_IN}{name}. For yours, write its path or rename it."
                )
            return replace(spec, name=name)
        if spec.name in self.pinned:
            return spec
        if spec.plugin and not os.path.isfile(spec.plugin[0]):
            raise UserError(f"There is no file {spec.plugin[0]} in {Path.cwd()}.")
        if not (spec.plugin or spec.name in self.entries):
            unknown = unknown_name(self.kind, spec.name, [*self.entries, *self.groups])
            raise UserError(f"{unknown} Put a path that has , = + or : in 'single quotes'.")
        return spec

    @property
    def _users(self) -> dict[str, Entry]:
        return self._installed | self._dropped_in(Path.cwd()) | self._dropped_in(PRODUCT)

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
            if root.resolve() != PRODUCT.resolve() or file.stem not in ours
        }


def _pick(module: ModuleType, member: str | None, path: Path) -> str:
    """With no name given: the one thing that the file defines, or the one named after it."""
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    defined = [
        n for n, value in public.items() if getattr(value, "__module__", "") == module.__name__
    ]
    if member:
        if not hasattr(module, member):
            raise UserError(f"In {path.name}: {unknown_name('name', member, defined)}")
        return member
    namesakes = [
        n for n in defined if n.lower().replace("_", "") == path.stem.lower().replace("_", "")
    ]
    methods = [n for n in defined if hasattr(public[n], "build") or hasattr(public[n], "fit")]
    for names in (namesakes, methods, defined):
        if len(names) == 1:
            return names[0]
    raise UserError(
        f"{path} defines {', '.join(defined) or 'no function or class'}. "
        f"Name one, as {path.name}:NAME."
    )


def option_content(option: str) -> object:
    """An option may name a file or a folder, and then what is there counts."""
    from patchbench.benchmark.core.hashing import file_digest, files_stamp

    if os.path.isdir(option):
        return files_stamp(Path(option).resolve().rglob("*"))
    return file_digest(Path(option)) if os.path.isfile(option) else None

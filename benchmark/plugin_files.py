"""Import a user's Python file, with all of their code that it imports, afresh and observed."""

import builtins
import importlib
import os
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmark.errors import UserError, explain
from benchmark.hashing import digest
from benchmark.observation import OBSERVER, OUR_PACKAGES, Observation
from benchmark.provenance import source_digest
from benchmark.store import write_atomically

_PRIVATE = "patchbench_plugin_"

_loading: set[Path] = set()


@dataclass(frozen=True)
class PluginFile:
    """It imports from its own folder, from above its package if it is in one, and from `home`,
    where the command was run. An installed plugin has a `module` name.

    `sources` keeps each Python file as it was first read, so that an edit does not disturb a run
    that has begun. `mirror` stands for the root of the file system on a machine that lacks `path`.
    `imports` has the last import, and `observed` what each one read.
    """

    path: Path
    home: Path
    module: str | None = None
    mirror: Path | None = None
    sources: dict[str, bytes] = field(default_factory=dict)
    imports: deque["Import"] = field(default_factory=lambda: deque(maxlen=1))
    observed: list[Observation] = field(default_factory=list)

    def load(self) -> "Import":
        """A new import, which holds no state from earlier ones."""
        if self.path in _loading:
            raise UserError(
                'It runs itself as it is imported. Put that under `if __name__ == "__main__":`.'
            )
        _loading.add(self.path)
        try:
            self.imports.append(Import(self))
            self.observed.append(self.imports[0].observation)
        except (Exception, SystemExit) as error:
            if not self.imports:  # Otherwise it registers a name that can be taken only once.
                raise UserError(f"Cannot import {self.path}.\n{explain(error)}") from error
        finally:
            _loading.remove(self.path)
        return self.imports[0]

    def mirrored_in(self, folder: Path) -> "PluginFile":
        """The plugin as it can be sent away, with a copy of all that it has read so far."""
        for file in {file for each in self.observed for file in each.reads}:
            if os.path.isfile(file):
                content = self.sources.get(file) or Path(file).read_bytes()
                write_atomically(_under(folder, Path(file).absolute()), content)
        return replace(self, mirror=folder, imports=deque(maxlen=1), observed=[])


class Import:
    """While it is `running`, it has the user's modules to itself: two plugins may each have a
    `helper`, and one that the calling script imported earlier may be out of date."""

    def __init__(self, file: PluginFile) -> None:
        self.file, path, home = file, file.path, file.home
        if file.mirror and not path.exists():
            path, home = _under(file.mirror, path), _under(file.mirror, home)
        self.folder = path.parent
        above = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        self._folders = [] if file.module else [home, above, path.parent]
        self._package = _PRIVATE + digest(str(file.path))
        self._modules: dict[str, ModuleType] = {}
        in_package = file.module and above != path.parent
        top = above / path.relative_to(above).parts[0]
        self.observation = Observation(f"{top}{os.sep}" if in_package else str(path))
        importlib.invalidate_caches()
        with self.running():
            self.module = importlib.import_module(file.module) if file.module else self._run(path)

    @contextmanager
    def running(self) -> Iterator[None]:
        others = self._exchange(self._modules)
        self._open_folders()
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            # Its modules stay, since pickling and compiling look them up by name.
            taken = set(map(self._family, self._modules))
            kept = {name: m for name, m in others.items() if self._family(name) not in taken}
            self._exchange(kept | self._modules)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if not isinstance(finder, Import))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        origin = spec and spec.origin
        if spec and origin and origin.endswith(".py") and self.observation.is_the_users(origin):
            spec.loader = _Loader(name, origin, self)
        return spec

    def execute(self, module: ModuleType, file: str) -> None:
        if file not in self.file.sources:
            self.file.sources[file] = Path(file).read_bytes()
        source = self.file.sources[file]
        code = compile(source, file, "exec", dont_inherit=True)
        self.observation.read(file, source_digest(source))
        vars(module)[OBSERVER] = self.observation
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": self._import}
        self._modules[module.__name__] = module
        try:
            exec(code, vars(module))
        except BaseException:
            del self._modules[module.__name__]
            raise

    def _run(self, path: Path) -> ModuleType:
        # A package of its own lets the file use relative imports.
        package = ModuleType(self._package)
        package.__path__ = [str(path.parent)]
        name = f"{self._package}.{path.stem.replace('.', '_')}"
        spec = spec_from_file_location(name, path, submodule_search_locations=None)
        assert spec
        module = module_from_spec(spec)
        self._modules[self._package] = package
        sys.modules.update({self._package: package, name: module})
        self.execute(module, str(path))
        return module

    def _import(self, name: str, *more: Any, **named: Any) -> ModuleType:
        """The `import` statement of the user's modules. It may run long after they were loaded."""
        known = sys.modules.get(name)
        if known and (known is self._modules.get(name) or not self._is_exchanged(name, known)):
            found = builtins.__import__(name, *more, **named)
        else:
            with self.running():
                found = builtins.__import__(name, *more, **named)
        if name in sys.modules and name not in self._modules:
            self.observation.imported(sys.modules[name])
        return found

    def _exchange(self, incoming: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put `incoming` in the place of the user's modules, and return those."""
        theirs = {n: m for n, m in list(sys.modules.items()) if self._is_exchanged(n, m)}
        compiled = {  # Python cannot import these twice.
            self._family(name)
            for name, module in theirs.items()
            if _file_of(module).endswith(tuple(EXTENSION_SUFFIXES))
        }
        outgoing = {name: m for name, m in theirs.items() if self._family(name) not in compiled}
        for name in outgoing:
            del sys.modules[name]
        for name in outgoing | incoming:
            parent, _, child = name.rpartition(".")
            if parent in sys.modules:  # A package that stays holds its children as attributes.
                vars(sys.modules[parent]).pop(child, None)
                vars(sys.modules[parent]).update(
                    {child: incoming[name]} if name in incoming else {}
                )
        sys.modules.update(incoming)
        return outgoing

    def _is_exchanged(self, name: str, module: object) -> bool:
        if name.startswith((_PRIVATE, "__main__", "__mp_main__")):
            return name.startswith(self._package)
        return os.path.isabs(file := _file_of(module)) and self.observation.is_the_users(file)

    def _family(self, name: str) -> str:
        return name if name.startswith(OUR_PACKAGES) else name.partition(".")[0]

    def _open_folders(self) -> None:
        packages = [importlib.import_module(name) for name in OUR_PACKAGES]
        for folder in self._folders:
            if str(folder) in sys.path:
                sys.path.remove(str(folder))
            sys.path.insert(0, str(folder))
            # The user's own `defenses` folder joins ours, so that both can be imported from.
            for package in packages:
                theirs = str(folder / package.__name__)
                if os.path.isdir(theirs) and theirs != package.__path__[0]:
                    package.__path__[1:] = dict.fromkeys([theirs, *package.__path__[1:]])


class _Loader(SourceFileLoader):
    """Never reads bytecode, which is dated to the second and so can outlive an edit."""

    def __init__(self, name: str, path: str, owner: Import) -> None:
        super().__init__(name, path)
        self._owner = owner

    def exec_module(self, module: ModuleType) -> None:
        self._owner.execute(module, self.path)


def _file_of(module: object) -> str:
    """Read with no attribute lookup, which would wake a lazy module."""
    names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
    file = names.get("__file__")
    return file if isinstance(file, str) else ""


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)

"""Import a user's Python file, with all of their code that it imports, afresh and observed."""

import builtins
import importlib
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from patchbench.benchmark import PRODUCT
from patchbench.benchmark.config.registry import PluginFile
from patchbench.benchmark.core.errors import UserError, explain
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.provenance import source_digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.plugins.observation import OBSERVER, Observation

_PRIVATE = "patchbench_plugin_"
_COMPILED = tuple(EXTENSION_SUFFIXES)

_loading: set[Path] = set()
_running: list["Import"] = []
_put_on_the_path = {str(PRODUCT)}  # By a checkout, or by an earlier plugin.


def load(file: PluginFile) -> "Import":
    """A new import, which holds no state from earlier ones."""
    if file.path in _loading:
        raise UserError(
            'It runs itself as it is imported. Put that under `if __name__ == "__main__":`.'
        )
    _loading.add(file.path)
    try:
        file.last_import = Import(file)
    except (Exception, SystemExit) as error:
        if not file.last_import:  # Otherwise it registers a name that can be taken only once.
            raise UserError(f"Cannot import {file.path}.\n{explain(error)}") from error
    finally:
        _loading.remove(file.path)
    loaded: Import = file.last_import
    return loaded


def mirrored(file: PluginFile, folder: Path) -> PluginFile:
    """The plugin as it can be sent away, with a copy of all that it has read so far."""
    for read in filter(os.path.isfile, file.reads):
        content = file.sources.get(read) or Path(read).read_bytes()
        write_atomically(_under(folder, Path(read).absolute()), content)
    return replace(file, mirror=folder, last_import=None)


class Import:
    """While it is `running`, it has the user's modules to itself: two plugins may each have a
    `helper`, and one that the calling script imported earlier may be out of date."""

    def __init__(self, file: PluginFile) -> None:
        self.file, path, home = file, file.path, file.home
        if file.mirror and not path.exists():
            path, home = _under(file.mirror, path), _under(file.mirror, home)
        self.folder = path.parent
        above = next(folder for folder in path.parents if not (folder / "__init__.py").exists())
        self._folders = [] if file.module else [*map(str, (path.parent, above, home))]
        self._package = _PRIVATE + digest(str(file.path))
        self._libraries: set[str] = set()
        self._modules: dict[str, ModuleType] = {}
        in_package = file.module and above != path.parent
        top = above / path.relative_to(above).parts[0]
        self.observation = Observation(f"{top}{os.sep}" if in_package else str(path))
        self.observation.listeners.append(file.reads.add)
        importlib.invalidate_caches()
        with self.running():
            self.module = importlib.import_module(file.module) if file.module else self._run(path)

    @contextmanager
    def running(self) -> Iterator[None]:
        others = self._exchange(self._modules)
        _put_on_the_path.update(set(self._folders) - set(sys.path))
        sys.path[:] = dict.fromkeys([*self._folders, *sys.path])
        sys.meta_path.insert(0, self)
        _running.append(self)
        try:
            yield
        finally:
            _running.pop()
            sys.meta_path.remove(self)
            self._modules = self._exchange({})
            # The last plugin's modules stay, since pickling and compiling look them up by name.
            staying = {} if _running else self._modules
            taken = set(map(_top, staying))
            sys.modules.update({n: m for n, m in others.items() if _top(n) not in taken} | staying)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        finders = (finder for finder in sys.meta_path if not isinstance(finder, Import))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        theirs = (os.path.join(folder, name, "__init__.py") for folder in _put_on_the_path)
        if spec and spec.origin and spec.origin in theirs:
            # Python prefers a package anywhere on the path to the user's plain folder of that name.
            spec = (
                PathFinder.find_spec(name, [f for f in self._folders if f != str(PRODUCT)]) or spec
            )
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
        exec(code, vars(module))

    def _run(self, path: Path) -> ModuleType:
        # A package of its own lets the file use relative imports.
        package = ModuleType(self._package)
        package.__path__ = [str(path.parent)]
        name = f"{self._package}.{path.stem.replace('.', '_')}"
        spec = spec_from_file_location(name, path, submodule_search_locations=None)
        assert spec
        module = module_from_spec(spec)
        sys.modules.update({self._package: package, name: module})
        self.execute(module, str(path))
        return module

    def _import(self, name: str, *more: Any, **named: Any) -> ModuleType:
        """The `import` statement of the user's modules. It may run long after they were loaded."""
        known = sys.modules.get(name)
        at_hand = known and (
            known is self._modules.get(name) or not self._is_exchanged(name, known)
        )
        with nullcontext() if at_hand or self in _running[-1:] else self.running():
            found = builtins.__import__(name, *more, **named)
        if (known := sys.modules.get(name)) and not self._is_exchanged(name, known):
            self.observation.imported(known)
        return found

    def _exchange(self, incoming: dict[str, ModuleType]) -> dict[str, ModuleType]:
        """Put `incoming` in the place of the user's modules, and return those."""
        new = sys.modules.keys() - self._libraries
        theirs = {n: sys.modules[n] for n in new if self._is_exchanged(n, sys.modules[n])}
        self._libraries |= new - theirs.keys()
        # Python cannot import compiled modules twice.
        compiled = {_top(n) for n, m in theirs.items() if _place(m).endswith(_COMPILED)}
        outgoing = {name: sys.modules.pop(name) for name in theirs if _top(name) not in compiled}
        sys.modules.update(incoming)
        return outgoing

    def _is_exchanged(self, name: str, module: object) -> bool:
        if name.startswith((_PRIVATE, "__main__", "__mp_main__")):
            return name.startswith(self._package)
        return self.observation.is_the_users(_place(module))


class _Loader(SourceFileLoader):
    """Never reads bytecode, which is dated to the second and so can outlive an edit."""

    def __init__(self, name: str, path: str, owner: Import) -> None:
        super().__init__(name, path)
        self._owner = owner

    def exec_module(self, module: ModuleType) -> None:
        self._owner.execute(module, self.path)


def _place(module: object) -> str:
    """A module's file, or a namespace's folder. No attribute is looked up, which would wake a lazy
    module."""
    names = object.__getattribute__(module, "__dict__") if isinstance(module, ModuleType) else {}
    place = names.get("__file__") or min(getattr(names.get("__path__"), "_path", ()), default="")
    return place if isinstance(place, str) else ""


def _top(name: str) -> str:
    return name.partition(".")[0]


def _under(root: Path, path: Path) -> Path:
    return root / path.relative_to(path.anchor)

"""A user's Python file: what it depends on, and importing it. Only `load` runs any of it."""

import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import ModuleType

from benchmark import PRODUCT
from benchmark.errors import UserError, blaming, explain
from benchmark.hashing import digest, file_digest
from benchmark.store import write_atomically

# A string in the source that names such a file makes the file a part of the plugin.
_DATA_SUFFIXES = (
    ".pt", ".pth", ".ckpt", ".safetensors", ".onnx", ".bin", ".weights", ".npy", ".npz", ".pkl",
    ".cfg", ".json", ".yaml", ".yml", ".toml", ".png", ".jpg",
)  # fmt: skip
_OUR_PACKAGES = ("attacks", "defenses", "benchmark", "leaderboard")

_loaded: dict[Path, ModuleType] = {}
_loading: set[Path] = set()
_neighbours: set[str] = set()


@dataclass(frozen=True)
class PluginFile:
    """It imports from its own folder, from above its package if it is in one, and from `home`,
    where the command was run."""

    path: Path
    home: Path

    @cached_property
    def files(self) -> list[Path]:
        """The file, the neighbours that it imports, and the data files that they name."""
        found = [self.path]
        for file in found:
            if file.suffix == ".py":
                found += [path for path in dict.fromkeys(self._uses(file)) if path not in found]
        return found

    @cached_property
    def digest(self) -> str:
        return digest([file_digest(file) for file in self.files])

    def copied_to(self, folder: Path) -> "PluginFile":
        """The same plugin under `folder`, which stands for the root of the file system."""

        def moved(path: Path) -> Path:
            return folder / path.relative_to(path.anchor)

        for file in self.files:
            write_atomically(moved(file), file.read_bytes())
        return replace(self, path=moved(self.path), home=moved(self.home))

    def load(self) -> ModuleType:
        """Imported afresh, with its neighbours, whenever any of them has changed."""
        name = f"patchbench_plugin_{digest(str(self.path), self.digest)}"
        if self.path in _loading:
            raise UserError(
                'It runs itself as it is imported. Put that under `if __name__ == "__main__":`.'
            )
        if self.path not in _loaded or _loaded[self.path].__package__ != name:
            self._open_folders()
            _loading.add(self.path)
            try:
                _loaded[self.path] = self._import(name)
            except (Exception, SystemExit) as error:
                raise UserError(f"Cannot import {self.path}.\n{explain(error)}") from error
            finally:
                _loading.remove(self.path)
        return _loaded[self.path]

    @cached_property
    def _folders(self) -> list[Path]:
        above = next(p for p in self.path.parents if not (p / "__init__.py").exists())
        return list(dict.fromkeys([self.path.parent, above, self.home]))

    def _uses(self, file: Path) -> Iterator[Path]:
        for node in ast.walk(_parse(file)):
            if isinstance(node, ast.Import):
                yield from self._modules([alias.name for alias in node.names], self._folders)
            elif isinstance(node, ast.ImportFrom):
                names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
                folders = list(file.parents[node.level - 1 : node.level]) if node.level else None
                yield from self._modules(names, folders or self._folders)
            elif isinstance(node, ast.Constant) and str(node.value).endswith(_DATA_SUFFIXES):
                places = (folder / str(node.value) for folder in (file.parent, self.home))
                yield from (place.resolve() for place in places if os.path.isfile(place))

    def _modules(self, names: list[str], folders: list[Path]) -> Iterator[Path]:
        for folder in folders:
            for name in names:
                if self._is_a_library(folder / name.partition(".")[0]):
                    continue
                place = folder
                for part in name.split("."):
                    place /= part
                    yield from filter(os.path.isfile, (place / "__init__.py", Path(f"{place}.py")))

    def _is_a_library(self, package: Path) -> bool:
        """An installed plugin lies beside torch and all the rest, which are no part of it."""
        if package.parent == PRODUCT and package.name in (*_OUR_PACKAGES, "patchbench"):
            return True
        installed = package.parent.name in {"site-packages", "dist-packages"}
        return installed and package not in self.path.parents

    def _open_folders(self) -> None:
        """Forget the last plugin's neighbours, which may have the same names or be out of date."""
        _neighbours.update(str(file) for file in self.files)
        for name, module in list(sys.modules.items()):
            ours = name in _OUR_PACKAGES or name.startswith(("patchbench_plugin_", "__main__"))
            if not ours and getattr(module, "__dict__", {}).get("__file__") in _neighbours:
                del sys.modules[name]
        packages = [importlib.import_module(name) for name in _OUR_PACKAGES]
        for folder in reversed(self._folders):
            if str(folder) in sys.path:
                sys.path.remove(str(folder))
            sys.path.insert(0, str(folder))
            # The user's own `defenses` folder joins ours, so that both can be imported from.
            for package in packages:
                theirs = folder / package.__name__
                if theirs.is_dir() and str(theirs) not in package.__path__:
                    package.__path__.insert(1, str(theirs))
        importlib.invalidate_caches()

    def _import(self, name: str) -> ModuleType:
        # A package of its own lets the file use relative imports.
        package = sys.modules[name] = ModuleType(name)
        package.__path__ = [str(self.path.parent)]
        module = sys.modules[f"{name}.{self.path.stem}"] = ModuleType(f"{name}.{self.path.stem}")
        module.__file__, module.__package__ = str(self.path), name
        # Bytecode is dated to the second, so it can outlive an edit.
        for file in self.files:
            if file.suffix == ".py" and os.access(file.parent, os.W_OK):
                Path(importlib.util.cache_from_source(str(file))).unlink(missing_ok=True)
        exec(compile(_parse(self.path), self.path, "exec"), vars(module))
        return module


def _parse(path: Path) -> ast.Module:
    with blaming(path, SyntaxError):
        return ast.parse(path.read_bytes(), path.name)

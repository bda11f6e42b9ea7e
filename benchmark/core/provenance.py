"""Digests of the code that an artifact was made by, for its key in the store.

A model's `fingerprint` says which model it is, and stays the same from release to release. These
change whenever the code that runs it does, so that an edit or an upgrade is never served old work.
"""

import ast
from collections.abc import Iterator
from functools import cache, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from patchbench.benchmark import PRODUCT, SHIPPED
from patchbench.benchmark.core.hashing import bytes_digest, digest, file_digest

# Read all at once, so that an edit during a run is not taken for the code that is running.
_SOURCES = {
    name.removesuffix(".__init__"): file.read_bytes()
    for package in ("benchmark", "attacks", "defenses")
    for file in sorted((PRODUCT / package).rglob("[!.]*.py"))
    for name in [".".join(("patchbench", *file.relative_to(PRODUCT).with_suffix("").parts))]
}
# The libraries that compute, by the name that imports them.
_LIBRARIES = {
    "torch": ("torch",),
    "torchvision": ("torchvision",),
    "numpy": ("numpy",),
    "PIL": ("pillow",),
    "scipy": ("scipy",),
    "art": ("adversarial-robustness-toolbox", "scipy"),
    "transformers": ("transformers", "timm"),
    "ultralytics": ("ultralytics",),
}


def source_digest(source: bytes) -> str:
    """Of what Python code does: its comments, docstrings and layout do not count."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return bytes_digest(ast.unparse(tree).encode())


def code_digest(*modules: str) -> str:
    """Of some of our modules, of all ours that they import, and of the libraries that those do."""
    reached = list(dict.fromkeys(modules))
    for name in reached:
        reached += [other for other in _imports(name) if other not in reached]
    ours = {name: _module_digest(name) for name in reached if name in _SOURCES}
    return digest(ours, versions(*{name.partition(".")[0] for name in reached}))


@cache
def whole_digest() -> str:
    """Of all our code, shipped files and libraries. It parses nothing, so it is quick."""
    shipped = [file_digest(file) for file in sorted(SHIPPED.rglob("[!.]*.*"))]
    return digest(list(map(bytes_digest, _SOURCES.values())), shipped, versions(*_LIBRARIES))


def model_key(model: Any) -> list[object]:
    """A model's fingerprint, with the code of its layers and of the functions that they hold."""
    parts = list(model.modules())
    held = (value for part in parts for value in vars(part).values() if callable(value))
    borrowed = [(type(part).__name__, getattr(part, "depends_on", "")) for part in parts]
    return [
        model.fingerprint(),
        code_digest(*map(home_of, parts), *map(home_of, held)),
        digest(borrowed),
    ]


def home_of(code: object) -> str:
    """The name of the module that defines a function, or an object's class."""
    while isinstance(code, partial):
        code = code.func
    return getattr(code, "__module__", None) or ""


def versions(*imported: str) -> dict[str, str]:
    """Of those among them that are installed."""
    names = (name for module in imported for name in _LIBRARIES.get(module, ()))
    return {name: found for name in names if (found := _version(name))}


@cache
def _version(distribution: str) -> str | None:
    try:
        return version(distribution)
    except PackageNotFoundError:
        return None


@cache
def _module_digest(name: str) -> str:
    return source_digest(_SOURCES[name])


@cache
def _imports(name: str) -> set[str]:
    def names() -> Iterator[str]:
        for node in ast.walk(ast.parse(_SOURCES.get(name, b""))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                yield node.module
                yield from {f"{node.module}.{alias.name}" for alias in node.names} & _SOURCES.keys()

    return set(names())

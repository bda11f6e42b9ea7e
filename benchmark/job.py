"""What a command was asked to work with."""

import re
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmark.data.splits import Splits
from benchmark.hashing import digest, file_digest
from benchmark.registry import Registry
from benchmark.store import Store
from benchmark.suite import Suite


@cache
def libraries() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}


@dataclass(frozen=True)
class Job:
    """All that the cells of one run have in common."""

    suite: Suite
    defenses: Registry
    attacks: Registry
    data_root: Path
    store: Store
    device: str = "auto"
    seed: int = 0
    retrain: bool = False

    @cached_property
    def splits(self) -> Splits:
        return Splits(self.suite.data, self.data_root)

    @cached_property
    def code(self) -> str:
        """A digest of the product's code and shipped weights, and of the libraries that compute.

        It is in each cell's key, so that the key can be found without loading any of them.
        """
        targets = [e.target for r in (self.defenses, self.attacks) for e in r.entries.values()]
        packages = sorted({"benchmark", *(re.split(r"[.:]", target)[0] for target in targets)})
        origins = [Path(spec.origin) for spec in map(find_spec, packages) if spec and spec.origin]
        files = [
            file
            for origin in origins
            for file in (
                sorted(origin.parent.rglob("*.*")) if origin.stem == "__init__" else [origin]
            )
            if file.suffix in {".py", ".safetensors", ".png", ".json"}
        ]
        return digest([file_digest(file) for file in files], libraries())

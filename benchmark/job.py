"""What a command was asked to work with."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from benchmark import PRODUCT
from benchmark.catalogue import DETECTORS
from benchmark.data.sources import source_stamp
from benchmark.data.splits import Splits
from benchmark.hashing import digest, file_digest
from benchmark.plugin_files import PluginFile
from benchmark.registry import Registry
from benchmark.specs import Spec
from benchmark.store import Store
from benchmark.suite import Suite


@cache
def libraries() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "torchvision", "numpy", "pillow")}


class Cell(NamedTuple):
    """With `earlier`, the attack does not run: the patch beside that record is scored on I1."""

    defense: Spec
    attack: Spec
    earlier: Path | None = None


@dataclass(frozen=True)
class Job:
    """All that the cells of one run have in common. `ray` is `local` or a cluster's address."""

    suite: Suite
    defenses: Registry
    attacks: Registry
    data_root: Path
    store: Store
    device: str = "auto"
    seed: int = 0
    retrain: bool = False
    ray: str | None = None
    detectors: Registry = DETECTORS

    @cached_property
    def splits(self) -> Splits:
        return Splits(self.suite.data, self.data_root)

    @cached_property
    def code(self) -> str:
        """A digest of the product's code and shipped weights, and of the libraries that compute.

        It is in each cell's key, so that the key can be found without loading any of them.
        """
        files = [
            file
            for package in ("benchmark", "attacks", "defenses")
            for file in sorted((PRODUCT / package).rglob("*.*"))
            if file.suffix in {".py", ".safetensors", ".png", ".json"}
        ]
        return digest([file_digest(file) for file in files], libraries())

    def pinned(
        self, cells: Collection[Cell], keep: Callable[[PluginFile], PluginFile] = lambda file: file
    ) -> "Job":
        """Each plugin is read once, so that editing it does not disturb a run that has begun."""

        def pin(registry: Registry, specs: list[Spec]) -> Registry:
            parts = {part.name: part for spec in specs for part in spec.parts}
            sources = {name: registry.source(part) for name, part in parts.items()}
            return replace(registry, pinned={n: keep(file) for n, file in sources.items() if file})

        detector = self.suite.detector or self.suite.backbone
        return replace(
            self,
            defenses=pin(self.defenses, [cell.defense for cell in cells]),
            attacks=pin(self.attacks, [cell.attack for cell in cells if not cell.earlier]),
            detectors=pin(self.detectors, [self.detectors.parse(detector)] if detector else []),
        )

    def key(self, cell: Cell) -> dict[str, object]:
        return self._shared_key | self.named_files(cell)

    def named_files(self, cell: Cell) -> dict[str, object]:
        """The cell's names, with the content of the plugins and files that they stand for."""
        earlier = cell.earlier and [file_digest(f) for f in sorted(cell.earlier.parent.iterdir())]
        return self._named_by_suite | {
            "defense": [str(cell.defense), self.defenses.key(cell.defense)],
            "attack": [str(cell.attack), earlier or self.attacks.key(cell.attack)],
        }

    @cached_property
    def _named_by_suite(self) -> dict[str, object]:
        suite, palette = self.suite, self.suite.threat.palette
        detector = suite.detector or suite.backbone
        return {
            "palette": palette and Path(palette).is_file() and file_digest(Path(palette)),
            "detector": detector and self.detectors.key(self.detectors.parse(detector)),
        }

    @cached_property
    def _shared_key(self) -> dict[str, object]:
        data = self.suite.data
        return {
            "code": self.code,
            "suite": self.suite,
            "data": [source_stamp(s, self.data_root) for s in (data.i0, data.i1, *data.training)],
            "device": self.device,
            "seed": self.seed,
            "retrain": self.retrain,
        }

"""What a command was asked to work with."""

import os
import platform
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from patchbench.benchmark.config.catalogue import DETECTORS
from patchbench.benchmark.config.registry import Registry, option_content
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import file_digest
from patchbench.benchmark.core.provenance import whole_digest
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.data.sources import source_stamp
from patchbench.benchmark.data.splits import Splits


class Cell(NamedTuple):
    """With `earlier`, the attack does not run: the patch beside that record is scored on I1."""

    defense: Spec
    attack: Spec
    earlier: Path | None = None


class StoredCell(NamedTuple):
    """`name` is its folder's, among the store's cells."""

    name: str
    cached: bool


class Seeds(NamedTuple):
    """Of making the detector and the defenses, of the attacks, and of the transforms in scoring."""

    building: int
    fitting: int
    scoring: int


@dataclass(frozen=True)
class Job:
    """All that the cells of one run have in common. `ray` is `local` or a cluster's address.

    With `keep`, a cell that already has results where they are written does not run.
    """

    suite: Suite
    defenses: Registry
    attacks: Registry
    data_root: Path
    store: Store
    device: str = "auto"
    seeds: Seeds = Seeds(0, 0, 0)  # noqa: RUF009
    retrain: bool = False
    ray: str | None = None
    detectors: Registry = DETECTORS
    keep: bool = False

    @cached_property
    def splits(self) -> Splits:
        return Splits(self.suite.data, self.data_root)

    def pinned(self, cells: Collection[Cell]) -> "Job":
        """Each plugin is read once, so that editing it does not disturb a run that has begun."""

        def pin(registry: Registry, specs: list[Spec]) -> Registry:
            parts = (p for spec in specs for p in spec.parts if p.name not in registry.built_in)
            return replace(registry, pinned={part.name: registry.source(part) for part in parts})

        return replace(
            self,
            defenses=pin(self.defenses, [cell.defense for cell in cells]),
            attacks=pin(self.attacks, [cell.attack for cell in cells if not cell.earlier]),
            detectors=pin(self.detectors, [self._detector] if self._detector else []),
        )

    def shortcut(self, cell: Cell) -> dict[str, object] | None:
        """A key that finds a finished cell without loading torch. A plugin's cells have none,
        since only running it shows what it depends on."""
        named = self._named(cell)
        if not all(registry.is_static(spec) for registry, spec in named):
            return None
        earlier = cell.earlier and [file_digest(f) for f in sorted(cell.earlier.parent.iterdir())]
        return self._shared_key | {
            "names": self.named_files(cell),
            "earlier": [str(cell.attack), earlier],
        }

    def named_files(self, cell: Cell) -> list[object]:
        """The cell's names, with the content of the files that its options name."""
        palette = self.suite.threat.palette
        return [palette and option_content(palette), *(r.key(s) for r, s in self._named(cell))]

    def _named(self, cell: Cell) -> list[tuple[Registry, Spec]]:
        named = (
            (self.detectors, self._detector),
            (self.defenses, cell.defense),
            (self.attacks, None if cell.earlier else cell.attack),
        )
        return [(registry, spec) for registry, spec in named if spec]

    @cached_property
    def _detector(self) -> Spec | None:
        text = self.suite.detector or self.suite.backbone
        return self.detectors.parse(text, typed=False) if text else None

    @cached_property
    def _shared_key(self) -> dict[str, object]:
        data = self.suite.data
        return {
            "code": whole_digest(),
            "suite": self.suite,
            "data": [source_stamp(s, self.data_root) for s in (data.i0, data.i1, *data.training)],
            # Only torch can tell which device and precision that means here.
            "device": [self.device, platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES")],
            "seeds": self.seeds,
            "retrain": self.retrain,
        }

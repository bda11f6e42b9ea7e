"""A suite's data: I0, I1, the held-out part of I0, and what detectors train on."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from benchmark.data.dataset import UNLABELLED, Dataset
from benchmark.data.sources import open_source
from benchmark.errors import UserError
from benchmark.suite import Data


@dataclass(frozen=True)
class Splits:
    """Reads each source when it is first needed. `label` gives labels to images without any."""

    sources: Data
    root: Path
    label: Callable[[Dataset], Dataset] = lambda images: images

    def check(self) -> None:
        """Read both splits now, so that a fault in either is reported early."""
        _ = self.i0, self.i1

    @cached_property
    def i0(self) -> Dataset:
        return self._limited(self._parts[0] if self.sources.held_out else self._whole_i0)

    @cached_property
    def i1(self) -> Dataset:
        unseen = self._parts[1] if self.sources.held_out else self._open(self.sources.i1)
        _refuse_overlap(self._parts[0] if self.sources.held_out else self._whole_i0, unseen)
        return self._limited(unseen)

    @property
    def held_out(self) -> Dataset:
        return self._limited(self._parts[1])

    def training(self) -> list[Dataset]:
        """I0 without its held-out part, and then the suite's other training sources."""
        return self._training

    def all_classes(self) -> Dataset | None:
        if self.sources.all_classes is None:
            return None
        return self._limited(self._open(self.sources.all_classes))

    @cached_property
    def _training(self) -> list[Dataset]:
        datasets = [self._parts[0], *map(self._open, self.sources.training)]
        for dataset in datasets:
            _refuse_overlap(dataset, self.i1)
        return [self._limited(dataset) for dataset in datasets]

    @cached_property
    def _whole_i0(self) -> Dataset:
        return self._open(self.sources.i0)

    @cached_property
    def _parts(self) -> tuple[Dataset, Dataset]:
        return self._whole_i0.parts()

    def _open(self, source: str) -> Dataset:
        self_labelled = self.sources.labels == "detector"
        dataset = open_source(source, self.root, self_labelled).renamed(self.sources.rename)
        return self.label(dataset) if dataset.format == UNLABELLED else dataset

    def _limited(self, dataset: Dataset) -> Dataset:
        return dataset.pick(self.sources.limit, "limit") if self.sources.limit else dataset


def _refuse_overlap(seen: Dataset, unseen: Dataset) -> None:
    fitted = {sample.picture.fingerprint: sample.id for sample in seen.samples}
    for sample in unseen.samples:
        if twin := fitted.get(sample.picture.fingerprint):
            raise UserError(
                f"The test image {sample.id} ({unseen.name}) is the same photograph as {twin} "
                f"({seen.name}), which is fitted on. Remove one of them."
            )

"""A suite's data: I0, I1, the held-out part of I0, and what detectors train on."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from patchbench.benchmark.config.suite import Data
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import UNLABELLED, Dataset
from patchbench.benchmark.data.duplicates import ImageHash, image_hashes, twins
from patchbench.benchmark.data.sources import open_source


@dataclass(frozen=True)
class _Reader:
    sources: Data
    root: Path
    label: Callable[[Dataset], Dataset] = lambda images: images

    def _read(self, source: str) -> Dataset:
        self_labelled = self.sources.labels == "detector"
        return open_source(source, self.root, self_labelled).renamed(self.sources.rename)

    def _labelled(self, dataset: Dataset) -> Dataset:
        return self.label(dataset) if dataset.format == UNLABELLED else dataset

    def _limited(self, dataset: Dataset) -> Dataset:
        return dataset.pick(self.sources.limit, "limit") if self.sources.limit else dataset

    def _hashes(self, dataset: Dataset) -> list[ImageHash]:
        """What `limit` cuts is not decoded, so only a copy of its very file is found."""
        used = self._limited(dataset).samples
        hashes = dict(zip(used, image_hashes(used, self.sources.fixed_camera), strict=True))
        return [hashes.get(sample) or sample.picture.fingerprint for sample in dataset.samples]


@dataclass(frozen=True)
class Splits(_Reader):
    """Reads each source when it is first needed. `label` gives labels to images without any."""

    def check(self) -> None:
        """Read both splits now, so that a fault in either is reported early."""
        _ = self.i0, self.i1

    @cached_property
    def i0(self) -> Dataset:
        return self._limited(self._parts[0] if self.sources.held_out else self._whole_i0)

    @cached_property
    def i1(self) -> Dataset:
        seen, unseen = self._sides
        for test, fitted in twins(self._hashes(unseen), self._hashes(seen)).items():
            raise UserError(
                f"The test image {unseen.samples[test].id} ({unseen.name}) is the same photograph "
                f"as {seen.samples[fitted].id} ({seen.name}), which is fitted on. "
                "Remove one of them. If they are two frames of one view, set data.fixed_camera."
            )
        return self._limited(self._parts[1] if self.sources.held_out else self._labelled(unseen))

    @property
    def held_out(self) -> Dataset:
        return self._limited(self._parts[1])

    @cached_property
    def training(self) -> Callable[[], list[Dataset]]:
        """Gives I0 without its held-out part, and then the suite's other training sources.

        Plugins get it, so it holds nothing of I1 but hashes.
        """
        seen, unseen = self._sides
        sources = self.sources.model_copy(update={"i1": "", "all_classes": None})
        return _Training(sources, self.root, self.label, i0=seen, unseen=self._hashes(unseen))

    def all_classes(self) -> Dataset | None:
        if self.sources.all_classes is None:
            return None
        return self._limited(self._labelled(self._read(self.sources.all_classes)))

    @cached_property
    def _sides(self) -> tuple[Dataset, Dataset]:
        """I0 and I1 before `label` and `limit`."""
        if self.sources.held_out:
            return self._read_i0.parts()
        return self._read_i0, self._read(self.sources.i1)

    @cached_property
    def _read_i0(self) -> Dataset:
        return self._read(self.sources.i0)

    @cached_property
    def _whole_i0(self) -> Dataset:
        return self._labelled(self._read_i0)

    @cached_property
    def _parts(self) -> tuple[Dataset, Dataset]:
        return self._whole_i0.parts()


@dataclass(frozen=True, kw_only=True)
class _Training(_Reader):
    i0: Dataset
    unseen: Sequence[ImageHash]

    def __call__(self) -> list[Dataset]:
        return self._datasets

    @cached_property
    def _datasets(self) -> list[Dataset]:
        i0 = self._labelled(self.i0)
        others = (self._labelled(self._read(source)) for source in self.sources.training)
        datasets = [i0 if self.sources.held_out else i0.parts()[0], *others]
        for dataset in datasets:
            for trained in twins(self._hashes(dataset), self.unseen):
                raise UserError(
                    f"The training image {dataset.samples[trained].id} ({dataset.name}) is the "
                    "same photograph as a test image. Remove it."
                )
        return [self._limited(dataset) for dataset in datasets]

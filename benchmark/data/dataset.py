"""The dataset contract."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import digest

Box = tuple[float, float, float, float]

UNLABELLED = "unlabelled"
_HELD_OUT_ONE_IN = 6


class Annotation(NamedTuple):
    """One labelled object. `ignore` means that missing it costs nothing and finding it earns
    nothing. A `crowd` is an ignored region that may hold any number of objects."""

    label: str
    box: Box
    ignore: bool = False
    crowd: bool = False


@dataclass(frozen=True, eq=False)
class Truth:
    """An image's N labelled objects: `boxes` is N x 4, and `labels` has N class names. Missing one
    that is marked `ignore` costs nothing, and a `crowd` is an ignored region."""

    boxes: np.ndarray
    labels: np.ndarray
    ignore: np.ndarray
    crowd: np.ndarray

    @classmethod
    def of(cls, annotations: Iterable[Annotation]) -> "Truth":
        rows = list(annotations)
        return cls(
            boxes=np.array([row.box for row in rows], dtype=float).reshape(-1, 4),
            labels=np.array([row.label for row in rows], dtype=str),
            ignore=np.array([row.ignore or row.crowd for row in rows], dtype=bool),
            crowd=np.array([row.crowd for row in rows], dtype=bool),
        )

    def rows(self) -> list[Annotation]:
        boxes = map(tuple, self.boxes.tolist())
        return list(
            map(Annotation, self.labels.tolist(), boxes, self.ignore.tolist(), self.crowd.tolist())
        )

    def __getitem__(self, keep: np.ndarray) -> "Truth":
        return Truth(self.boxes[keep], self.labels[keep], self.ignore[keep], self.crowd[keep])

    def __add__(self, other: "Truth") -> "Truth":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Truth(*map(np.concatenate, pairs))

    def scaled(self, x: float, y: float) -> "Truth":
        return replace(self, boxes=self.boxes * (x, y, x, y))

    def counted(self, label: str) -> np.ndarray:
        """The boxes of a class that a detector must find, M x 4."""
        return self.boxes.compress((self.labels == label) & ~self.ignore, axis=0)


class Picture(Hashable, Protocol):
    """Pixels that are produced on demand: a file, or a scene drawn from a seed."""

    @property
    def fingerprint(self) -> str: ...

    def open(self) -> Image.Image:
        """The upright RGB image."""


@dataclass(frozen=True, eq=False)
class Sample:
    """One image, not yet decoded. `truth` is in its own pixels, `width` x `height`."""

    id: str
    picture: Picture
    width: int
    height: int
    truth: Truth

    def resized(self, long_side: int) -> tuple[int, int]:
        scale = long_side / max(self.width, self.height, 1)
        return max(1, round(self.width * scale)), max(1, round(self.height * scale))

    def open(self) -> Image.Image:
        """The upright RGB image, at its full size."""
        image = self.picture.open()
        if image.size != (self.width, self.height):
            raise UserError(
                f"Image {self.id} is {image.width} x {image.height} when upright, but its "
                f"labels are for {self.width} x {self.height}. Correct the labels."
            )
        return image


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labelled images. `problems` lists what the reader dropped, each with its file.
    `categories` maps the format's own class ids, where it has any, to names."""

    name: str
    format: str
    samples: Sequence[Sample]
    problems: Sequence[str] = ()
    categories: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        """Covers pixels, labels and ids, but not where the files lie."""
        return digest(
            [
                (
                    sample.id,
                    sample.picture.fingerprint,
                    [a.tolist() for a in vars(sample.truth).values()],
                )
                for sample in self.samples
            ]
        )

    def count(self, label: str) -> int:
        return sum(len(sample.truth.counted(label)) for sample in self.samples)

    def shuffled(self, purpose: str) -> list[Sample]:
        return sorted(self.samples, key=lambda sample: digest(purpose, sample.id))

    def pick(self, count: int, purpose: str) -> "Dataset":
        """`count` samples, the same for the same `purpose`. They are chosen by a hash of the id,
        since neighbours in name order tend to show the same scene."""
        chosen = set(self.shuffled(purpose)[:count])
        return replace(self, samples=[sample for sample in self.samples if sample in chosen])

    def parts(self) -> tuple["Dataset", "Dataset"]:
        """Five sixths to fit on, and the sixth that is held out to choose by."""
        held = self.pick(len(self.samples) // _HELD_OUT_ONE_IN, "held out")
        chosen = set(held.samples)
        rest = [sample for sample in self.samples if sample not in chosen]
        return (
            replace(self, name=f"{self.name} (fitting part)", samples=rest),
            replace(held, name=f"{self.name} (held-out part)"),
        )

    def renamed(self, names: Mapping[str, str]) -> "Dataset":
        def rename(truth: Truth) -> Truth:
            return Truth.of(r._replace(label=names.get(r.label, r.label)) for r in truth.rows())

        if not names:
            return self
        return replace(self, samples=[replace(s, truth=rename(s.truth)) for s in self.samples])

    def showing(self, label: str) -> "Dataset":
        """The samples that have an object of that class."""
        return replace(self, samples=[s for s in self.samples if len(s.truth.counted(label))])

    def require(self, label: str) -> None:
        if not self.count(label):
            labels = sorted({str(name) for s in self.samples for name in s.truth.labels})
            cure = f" It has {', '.join(labels[:10])}: see `rename` and `target` in a suite file."
            raise UserError(
                f"{self.name} has no labelled {label}, so there is nothing to hide."
                + (cure if labels else "")
            )

    def as_json(self) -> dict[str, object]:
        samples = [
            {"id": sample.id, "width": sample.width, "height": sample.height}
            | {name: values.tolist() for name, values in vars(sample.truth).items()}
            for sample in self.samples
        ]
        return {"format": self.format, "samples": samples, "problems": list(self.problems)}

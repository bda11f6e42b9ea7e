"""The photographs that a network was trained on, so that none of them is called unseen.

`python -m patchbench.benchmark.detectors.seen DATA_ROOT` writes those of the shipped weights.
"""

import sys
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from pydantic import BaseModel, TypeAdapter
from torch import nn

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.catalogue import DOWNLOADS
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.duplicates import ImageHash, image_hashes, twins
from patchbench.benchmark.data.splits import Splits

_SHIPPED = SHIPPED / "seen.json"
_ATTRIBUTE = "_patchbench_seen"  # On the module, so that copies keep it. It is in no fingerprint.
_CURE = "Test on other data, or use weights that were trained without it."


class Seen(BaseModel, frozen=True):
    """A dataset that was trained on. A recipe names one without its `images`."""

    name: str
    fingerprint: str
    images: tuple[ImageHash, ...] = ()

    @classmethod
    def of(cls, dataset: Dataset) -> "Seen":
        images = tuple(image_hashes(dataset.samples))
        return cls(name=dataset.name, fingerprint=dataset.fingerprint, images=images)


_FILE = TypeAdapter(list[Seen])


def seen_by(model: nn.Module) -> tuple[Seen, ...]:
    """What any part of it was trained on, as far as is known."""
    known = (seen for part in model.modules() for seen in vars(part).get(_ATTRIBUTE, ()))
    return tuple(dict.fromkeys(known))


def set_seen(model: nn.Module, seen: Iterable[Seen]) -> None:
    vars(model)[_ATTRIBUTE] = tuple(seen)


def add_seen(model: nn.Module, datasets: Iterable[Dataset]) -> None:
    set_seen(model, [*seen_by(model), *map(Seen.of, datasets)])


def refuse_seen(model: nn.Module, i1: Dataset, exact: bool = False) -> None:
    """Raise if any part of a detector, or of its defense, was trained on an image of `i1`."""
    for seen in seen_by(model):
        if not seen.images and _is_named_by(seen, i1):
            raise UserError(
                f"The test set {i1.name} is not unseen: these weights were trained on "
                f"{seen.name}. {_CURE}"
            )
        images = seen.images or _shipped().get(seen.name, ())
        if found := images and twins(image_hashes(i1.samples, exact), images):
            raise UserError(
                f"The test set {i1.name} is not unseen: these weights were trained on "
                f"{len(found)} of its images, such as {i1.samples[min(found)].id}, as part of "
                f"{seen.name}. {_CURE}"
            )


def _is_named_by(seen: Seen, i1: Dataset) -> bool:
    """A folder's name, such as `images`, says nothing about what it holds."""
    source, colon, _ = seen.name.partition(":")
    built_in = bool(colon) and source in (*DOWNLOADS, "drawn")
    return any(
        data.fingerprint in seen.fingerprint.split("+") or (built_in and data.name == seen.name)
        for data in (i1, i1.parts()[0])
    )


@cache
def _shipped() -> dict[str, tuple[ImageHash, ...]]:
    return {seen.name: seen.images for seen in _FILE.validate_json(_SHIPPED.read_bytes())}


if __name__ == "__main__":
    datasets = Splits(load_suite("inria").data, Path(sys.argv[1])).training()
    _SHIPPED.write_bytes(_FILE.dump_json(list(map(Seen.of, datasets))) + b"\n")

"""What a defense makes of an image, before its detector sees it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from unittest.mock import patch

from torch import Tensor

from patchbench.benchmark.detectors.base import Detector


class _ShownError(Exception):
    """Ends a defense's run once it has shown a network its images."""


def networks(defended: Detector) -> list[Detector]:
    """The detectors within it that hold no other."""
    return [
        part for part in defended.modules() if isinstance(part, Detector) and not part.members()
    ]


def first_shown(defended: Detector, run: Callable[[Tensor], object], images: Tensor) -> Tensor:
    """The first batch that `run(images)` gives to any of its networks."""
    shown = []

    def keep(images: Tensor, *_: object, **__: object) -> None:
        shown.append(images.detach())
        raise _ShownError

    with ExitStack() as replaced, suppress(_ShownError):
        for network in networks(defended):
            for method in {"detect", "candidates"} & {*dir(network)}:
                replaced.enter_context(patch.object(network, method, keep))
        run(images.clone())
    return shown[0] if shown else images

"""The windowed path for a network that lies behind a defense, with no promise from the defense.

The defense runs on whole images, as it does when it is scored. What it shows the network is
compared with what it shows for the clean image, and the windows are wherever the two differ.
"""

from collections.abc import Callable, Sequence
from unittest.mock import patch

import torch
from scipy import ndimage
from torch import Tensor

from patchbench.benchmark.data.frames import Frame, TensorCache
from patchbench.benchmark.detectors.base import Differentiable, Split
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.shown import first_shown
from patchbench.benchmark.optim.windowed import WindowedDetector
from patchbench.benchmark.threat.placement import Window

_TILE = 4
_UNCHANGED = 2**-11  # An eighth of a grey level, and twice what float16 loses of a clean view.
_MOST_WINDOWS = 16


class BehindDefense:
    """`split` is that of `network`, whose `candidates` the defense calls."""

    def __init__(
        self,
        defended: Differentiable,
        network: Differentiable,
        split: Split,
        clean: Callable[[Frame], Tensor],
        pixels: int,
    ) -> None:
        self._defended, self._network, self._clean = defended, network, clean
        self._views = TensorCache()
        self._windowed = WindowedDetector(
            split, lambda frame: self._clean_view(frame).float(), pixels
        )

    def candidates(
        self, images: Tensor, frames: Sequence[Frame], windows: Sequence[Sequence[Window]]
    ) -> Candidates:
        """`windows` are where the patches lie. They get a gradient even if the defense undoes
        them."""
        views, whole = list(map(self._clean_view, frames)), self._network.candidates

        def answer(shown: Tensor) -> Candidates:
            if shown.shape != images.shape or not shown.requires_grad:
                return whole(shown)
            changed = map(_changed_windows, shown.detach().split(1), views)
            both = [[*found, *own] for found, own in zip(changed, windows, strict=True)]
            return self._windowed.candidates(shown, frames, both)

        with patch.object(self._network, "candidates", answer):
            return self._defended.candidates(images)

    def forget_images(self) -> None:
        self._views.clear()
        self._windowed.forget_images()

    def _clean_view(self, frame: Frame) -> Tensor:
        """Any picture would give the right result. This one gives the smallest windows."""

        def view() -> Tensor:
            image = self._clean(frame)
            shown = first_shown(self._defended, self._defended.candidates, image)
            kept = shown if shown.shape == image.shape else image
            return kept.to(torch.float16, memory_format=torch.channels_last)

        return self._views.get(frame.id, view)


def _changed_windows(image: Tensor, clean: Tensor) -> list[Window]:
    _, _, height, width = image.shape
    gaps = clean.float().sub_(image).abs_().permute(0, 2, 3, 1)
    by_tile = gaps.view(height // _TILE, _TILE, -1).amax(1).view(-1, width // _TILE, 3 * _TILE)
    changed = ~(by_tile.amax(2) <= _UNCHANGED).numpy()  # So that NaN counts.
    regions, count = ndimage.label(changed)
    return [
        (_TILE * across.start, _TILE * down.start, _TILE * across.stop, _TILE * down.stop)
        for down, across in ndimage.find_objects(
            regions.clip(max=1) if count > _MOST_WINDOWS else regions
        )
    ]

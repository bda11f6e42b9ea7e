"""BPDA through a wrapper of any kind, by way of the views that it shows the detectors inside it.

A view may be flipped, padded, resized or cropped. To learn how, its detector answers with
marker boxes: where those come out of the wrapper gives the affine map from the view to the image.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, grid_sample, pad
from torch.nn.utils.rnn import pad_sequence

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.detectors.base import Detector, Differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import straight_through

# Points run from -1 to 1 across an image. The markers lie on a grid that is bent, so that no flip
# or turn maps it onto itself.
_GRID = torch.cartesian_prod(*[torch.tensor([-0.5, 0, 0.5], dtype=torch.float64)] * 2)
_MARKERS = _GRID + _GRID.flip(1) ** 2 * torch.tensor([0.4, 0.2])
_MARKER_HALVES = torch.tensor([0.05, 0.1], dtype=torch.float64)
_MARKER_LOGITS = torch.linspace(11, 7, len(_MARKERS))  # Above any real box. Their order names them.
_FEWEST_MARKERS = 4  # Three fix a map, and the rest test it.
_ABSENT = -30.0
_ROUNDING = 1.5  # Pixels. A wrapper may round its boxes.
_IN_PLACE = torch.eye(2, 3, dtype=torch.float64)


class View(NamedTuple):
    """`to_image` maps its points to the image's. It is None if the markers did not come through."""

    detector: Differentiable
    pixels: Tensor
    to_image: Tensor | None


class ThroughViews(Differentiable):
    """Each image goes through one of its views, at random, so that every member is attacked."""

    def __init__(
        self, wrapper: Detector, members: Sequence[Differentiable], target: str, scoring: Scoring
    ) -> None:
        super().__init__()
        self.wrapper, self.classes = wrapper, wrapper.classes
        self._members, self._target, self._scoring = members, target, scoring
        self._shown = 0

    def candidates(self, images: Tensor) -> Candidates:
        found = [self._candidates(image) for image in images.split(1)]
        evasions = [each.evasion for each in found if each.evasion is not None]
        return Candidates(
            pad_sequence([each.boxes[0] for each in found], True),
            pad_sequence([each.objectness_logits[0] for each in found], True, _ABSENT),
            pad_sequence([each.class_log_probabilities[0] for each in found], True, _ABSENT),
            torch.stack(evasions).mean() if evasions else None,
        )

    def is_placed(self, image: Tensor) -> bool:
        """Whether each view's place is known, by its markers or by its likeness to the image."""
        self.view(image, math.inf)
        for view in filter(None, (self.view(image, number) for number in range(self._shown))):
            both = torch.stack([view.pixels, _warped(image, view.pixels, _IN_PLACE)])
            if view.to_image is None and torch.corrcoef(both.flatten(1))[0, 1].abs() < 0.5:
                return False
        return True

    @torch.no_grad()
    def view(self, image: Tensor, number: float) -> View | None:
        """Run the wrapper. Views before this one get their real boxes, since later ones may
        depend on those."""
        chosen: list[tuple[Differentiable, Tensor]] = []
        count, inside = 0, False

        def answer(
            member: Differentiable,
            real: Callable[..., Any],
            images: Tensor,
            *rest: Any,
            **named: Any,
        ) -> Any:
            nonlocal count, inside
            if inside:
                return real(images, *rest, **named)
            row, count = number - count, count + len(images)
            if 0 <= row < len(images):
                chosen.append((member, images[int(row)][None].float().clone()))
            if row < len(images):
                real = getattr(_Markers(member, self._target, row), real.__name__)
            inside = True
            try:
                return real(images, *rest, **named)
            finally:
                inside = False

        found = Detections.of([])
        with ExitStack() as stack:
            for member in self._members:
                for name in ("detect", "candidates"):
                    heard = partial(answer, member, getattr(member, name))
                    stack.enter_context(patch.object(member, name, heard))
            # One that adds up the candidates of two views cannot take markers for one of them.
            with suppress(*((RuntimeError, ValueError, IndexError) if number < math.inf else ())):
                (found,) = self.wrapper.detect(image.detach().clone(), self._scoring)
        self._shown = max(self._shown, count)
        return View(*chosen[0], _map(found.sure(self._target, 0), image)) if chosen else None

    def _candidates(self, image: Tensor) -> Candidates:
        number = int(torch.randint(self._shown, ())) if self._shown > 1 else 0
        plain = View(self._members[0], image, _IN_PLACE)
        detector, pixels, to_image = self.view(image, number) or self.view(image, 0) or plain
        to_image = _IN_PLACE if to_image is None else to_image
        found = detector.candidates(straight_through(pixels, _warped(image, pixels, to_image)))
        # Each box becomes the one round its corners, in the image's pixels.
        corners = found.boxes[..., [0, 1, 2, 1, 0, 3, 2, 3]].unflatten(-1, (4, 2)).double()
        moved = pad(2 * corners / _size(pixels) - 1, (0, 1), value=1) @ to_image.T.to(image.device)
        moved = ((moved + 1) / 2 * _size(image)).float()
        boxes = torch.cat([moved.amin(-2), moved.amax(-2)], -1)
        known = [detector.classes.index(c) if c in detector.classes else -1 for c in self.classes]
        classes = pad(found.class_log_probabilities, (0, 1), value=_ABSENT)[..., known]
        return Candidates(boxes, found.objectness_logits, classes, found.evasion)


class _Markers(Differentiable):
    """Finds the markers in one row of a batch, and nothing else."""

    def __init__(self, like: Detector, target: str, row: float) -> None:
        super().__init__()
        self.classes, self._index, self._row = like.classes, like.classes.index(target), row

    def candidates(self, images: Tensor) -> Candidates:
        corners = torch.cat([_MARKERS - _MARKER_HALVES, _MARKERS + _MARKER_HALVES], 1)
        boxes = (corners.to(images.device) + 1) / 2 * _size(images).repeat(2)
        logits = torch.where(
            torch.arange(len(images))[:, None] == self._row, _MARKER_LOGITS, _ABSENT
        )
        classes = torch.full((*logits.shape, len(self.classes)), _ABSENT)
        classes[..., self._index] = 0
        parts = boxes.float().repeat(len(images), 1, 1), logits, classes
        return Candidates(*(part.to(images.device) for part in parts))


def _map(found: Detections, image: Tensor) -> Tensor | None:
    """The map that takes the markers to the surest boxes, less any that were cut at an edge."""
    if len(found.scores) < len(_MARKERS):
        return None
    boxes = torch.from_numpy(found.boxes[(-found.scores).argsort(kind="stable")[: len(_MARKERS)]])
    size = _size(image).cpu()
    whole = ((boxes[:, :2] > 0) & (boxes[:, 2:] < size - 1)).all(1)
    start, end = pad(_MARKERS, (0, 1), value=1), (boxes[:, :2] + boxes[:, 2:]) / size - 1
    if whole.sum() < _FEWEST_MARKERS:
        return None
    fitted = torch.linalg.lstsq(start[whole], end[whole]).solution.T
    # If the boxes were rounded, a view that fits in place most likely is.
    for to_image, slack in ((fitted, 0.01), (_IN_PLACE, _ROUNDING), (fitted, _ROUNDING)):
        if ((start @ to_image.T - end)[whole] * size / 2).abs().max() < slack:
            return to_image
    return None


def _warped(image: Tensor, like: Tensor, to_image: Tensor) -> Tensor:
    with torch.autocast(image.device.type, enabled=False):
        grid = affine_grid(to_image.to(image)[None], list(like.shape), align_corners=False)
        return grid_sample(image, grid, align_corners=False)


def _size(images: Tensor) -> Tensor:
    return torch.tensor(images.shape[:1:-1], dtype=torch.float64, device=images.device)

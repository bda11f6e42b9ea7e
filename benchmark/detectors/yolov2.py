"""YOLOv2 (Redmon and Farhadi, 2017): anchors, objectness, a class softmax and a passthrough."""

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.anchors import Grid, grow_head, new_head
from patchbench.benchmark.detectors.base import Split, Trainable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.layers import fold_convolutions, layout, receptive_field
from patchbench.benchmark.detectors.networks import Body
from patchbench.benchmark.detectors.yolo_loss import yolo_loss


class YOLOv2(Trainable):
    family = "YOLOv2"
    stored_as = torch.float16
    half_precision = True

    def __init__(self, body: Body, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes, self.body = tuple(classes), body.name
        self.early, self.middle, self.deep = body.early, body.middle, body.deep
        self.passthrough, self.fuse = body.passthrough, body.fuse
        self.head = new_head(body.width, len(body.anchors), len(classes))
        self.grid = Grid(body.anchors, body.stride)
        self._as_made = layout(self)

    def forward(self, images: Tensor) -> Tensor:
        """The raw map: for each anchor, four box offsets, objectness, and the class logits."""
        return self._late(self.early(images))

    def candidates(self, images: Tensor) -> Candidates:
        return self._candidates_from(self.early(images))

    def split(self) -> Split | None:
        """A hook or an added layer may see the whole image, so crops would change its result."""
        if layout(self) != self._as_made or {"detect", "candidates"} & vars(self).keys():
            return None
        return Split(self.early, self._candidates_from, *receptive_field(self.early))

    def speed_up(self, dtype: torch.dtype) -> None:
        as_made = layout(self) == self._as_made
        fold_convolutions(self, dtype)
        self._as_made = layout(self) if as_made else []

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        return yolo_loss(self(images), self.grid, truths, self.classes)

    def with_class(self, name: str) -> Self:
        grown = copy.deepcopy(self)
        grown.classes = (*self.classes, name)
        grown.head = grow_head(self.head, self.grid)
        return grown

    def freeze_early(self) -> None:
        self.early.eval().requires_grad_(False)

    def _candidates_from(self, early: Tensor) -> Candidates:
        return self.grid.candidates(self._late(early))

    def _late(self, early: Tensor) -> Tensor:
        fine = self.middle(early)
        joined = torch.cat([self.passthrough(fine), self.deep(fine)], dim=1)
        raw: Tensor = self.head(self.fuse(joined))
        return raw

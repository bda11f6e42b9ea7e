"""YOLOv2 (Redmon and Farhadi, 2017): anchors, objectness, a class softmax and a passthrough."""

import copy
from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from benchmark.compute import Compute
from benchmark.data.dataset import Truth
from benchmark.detectors.base import Candidates, Split, Trainable
from benchmark.detectors.layers import fold_convolutions, receptive_field
from benchmark.detectors.networks import Body
from benchmark.detectors.yolo_loss import yolo_loss

_BOX_FIELDS = 4
_OBJECTNESS_PRIOR = -6.0  # Nearly every candidate is background; start out knowing that.
_MAX_LOG_SIZE = 4.0


class YOLOv2(Trainable):
    anchor_sizes: Tensor

    def __init__(self, body: Body, classes: Sequence[str]) -> None:
        super().__init__()
        self.classes = tuple(classes)
        self.body, self.stride = body.name, body.stride
        self.anchors = np.array(body.anchors, dtype=np.float32)
        self.register_buffer("anchor_sizes", torch.tensor(self.anchors), persistent=False)
        self.early, self.middle, self.deep = body.early, body.middle, body.deep
        self.passthrough, self.fuse = body.passthrough, body.fuse
        self.head = self._new_head(body.width)

    def forward(self, images: Tensor) -> Tensor:
        """The raw map: for each anchor, four box offsets, objectness, and the class logits."""
        return self._late(self.early(images))

    def candidates(self, images: Tensor) -> Candidates:
        return self._candidates_from(self.early(images))

    def split(self) -> Split:
        return Split(self.early, self._candidates_from, *receptive_field(self.early))

    def frozen(self, compute: Compute) -> Self:
        frozen = super().frozen(compute)
        fold_convolutions(frozen, compute.dtype)
        return frozen

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        boxes, logits = self._decode(self(images))
        return yolo_loss(boxes, logits, truths, self.classes, self.anchors, self.stride)

    def with_class(self, name: str) -> Self:
        grown = copy.deepcopy(self)
        grown.classes = (*self.classes, name)
        grown.head = grown._new_head(self.head.in_channels).to(self.head.weight.device)
        for new, old in zip(grown.head.parameters(), self.head.parameters(), strict=True):
            by_anchor = new.data.unflatten(0, (len(self.anchors), -1))
            by_anchor[:, :-1] = old.data.unflatten(0, (len(self.anchors), -1))
            by_anchor[:, -1] = 0
        return grown

    def freeze_early(self) -> None:
        self.early.eval().requires_grad_(False)

    def _candidates_from(self, early: Tensor) -> Candidates:
        boxes, logits = (part.flatten(1, 3) for part in self._decode(self._late(early)))
        return Candidates(boxes, logits[..., 0], logits[..., 1:])

    def _late(self, early: Tensor) -> Tensor:
        fine = self.middle(early)
        joined = torch.cat([self.passthrough(fine), self.deep(fine)], dim=1)
        raw: Tensor = self.head(self.fuse(joined))
        return raw

    def _new_head(self, width: int) -> nn.Conv2d:
        fields = _BOX_FIELDS + 1 + len(self.classes)
        head = nn.Conv2d(width, len(self.anchors) * fields, 1)
        nn.init.normal_(head.weight, std=0.01)
        bias = torch.zeros(len(self.anchors), fields)
        bias[:, _BOX_FIELDS] = _OBJECTNESS_PRIOR
        head.bias = nn.Parameter(bias.flatten())
        return head

    def _decode(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes and logits in float32, each batch x row x column x anchor x fields."""
        fields = raw.permute(0, 2, 3, 1).float().unflatten(3, (len(self.anchors), -1))
        rows, columns = (torch.arange(length, device=raw.device) for length in raw.shape[2:])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)[:, :, None]
        centres = (cells + fields[..., :2].sigmoid()) * self.stride
        halves = fields[..., 2:4].clamp(max=_MAX_LOG_SIZE).exp() * (self.anchor_sizes / 2)
        return torch.cat([centres - halves, centres + halves], dim=4), fields[..., _BOX_FIELDS:]

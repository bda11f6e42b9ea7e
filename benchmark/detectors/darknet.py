"""Networks in Darknet's own files: YOLOv2, v3, v4, their tiny forms, and Yolo-Fastest."""

import copy
import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.limits import CFG_WEIGHTS
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.formats.names import read_names
from patchbench.benchmark.detectors.anchors import Grid, grow_head, new_head
from patchbench.benchmark.detectors.base import Trainable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.darknet_cfg import Section, read_cfg
from patchbench.benchmark.detectors.darknet_layers import build_layers
from patchbench.benchmark.detectors.layers import fold_convolutions
from patchbench.benchmark.detectors.yolo_loss import yolo_loss

_EARLY_STRIDE = 8  # Layers are generic up to here, and are frozen when a defense trains.


class Darknet(Trainable):
    family = "Darknet"
    half_precision = True

    def __init__(self, sections: Sequence[Section], classes: Sequence[str]) -> None:
        super().__init__()
        layers = build_layers(sections)
        self.classes = tuple(classes)
        self.identity = digest(
            [(s.kind, {k: v for k, (v, _) in s.settings.items()}) for s in sections]
        )
        self.layers = nn.ModuleList(layer.module for layer in layers)
        self._sources = [layer.sources for layer in layers]
        self._last_reader = {s: place for place, layer in enumerate(layers) for s in layer.sources}
        self._early = next((i for i, layer in enumerate(layers) if layer.stride > _EARLY_STRIDE), 0)

    def forward(self, images: Tensor) -> list[tuple[Grid, Tensor]]:
        """Each output layer, with its raw map."""
        maps, outputs = {-1: images}, []
        for place, (layer, sources) in enumerate(zip(self.layers, self._sources, strict=True)):
            inputs = [maps[source] for source in sources]
            if isinstance(layer, Grid):
                outputs.append((layer, inputs[0]))
            maps[place] = inputs[0] if isinstance(layer, Grid) else layer(*inputs)
            maps = {s: kept for s, kept in maps.items() if self._last_reader.get(s, 0) > place}
        return outputs

    def candidates(self, images: Tensor) -> Candidates:
        parts = [grid.candidates(raw) for grid, raw in self(images)]
        return Candidates(
            torch.cat([part.boxes for part in parts], 1),
            torch.cat([part.objectness_logits for part in parts], 1),
            torch.cat([part.class_log_probabilities for part in parts], 1),
        )

    def speed_up(self, dtype: torch.dtype) -> None:
        fold_convolutions(self, dtype)

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        losses = [yolo_loss(raw, grid, truths, self.classes) for grid, raw in self(images)]
        return torch.stack(losses).mean()

    def with_class(self, name: str) -> Self:
        grown = copy.deepcopy(self)
        grown.classes = (*self.classes, name)
        for block, head, grid in grown.heads():
            block[0] = grow_head(head, grid)
        return grown

    def freeze_early(self) -> None:
        self.layers[: self._early].eval().requires_grad_(False)

    def heads(self) -> Iterator[tuple[nn.Sequential, nn.Conv2d, Grid]]:
        for block, grid in zip(self.layers, self.layers[1:], strict=False):
            if isinstance(block, nn.Sequential) and isinstance(grid, Grid):
                assert isinstance(block[0], nn.Conv2d)
                yield block, block[0], grid

    def stored_tensors(self) -> list[list[Tensor]]:
        """Each convolution's values, in the order of a weights file."""
        blocks = (block.state_dict() for block in self.layers if isinstance(block, nn.Sequential))
        order = "0.bias", "1.bias", "1.weight", "1.running_mean", "1.running_var", "0.weight"
        return [[state[name] for name in order if name in state] for state in blocks]


def load_darknet(cfg: Path, weights: Path, names: Path, backbone: bool = False) -> Darknet:
    """With `backbone`, the file may hold only the first layers, and the rest start at random."""
    sections, classes = read_cfg(cfg), read_names(names)
    outputs = [section for section in sections if section.kind in {"region", "yolo"}]
    if not outputs:
        raise UserError(f"{cfg} has no [region] or [yolo] layer, so it detects nothing.")
    for section in outputs:
        if section.whole("classes", 20) != len(classes):
            raise section.fault(f"{names} names {len(classes)} classes", "classes")
    with torch.device("meta"):  # The file's size is checked before any memory is spent.
        sizes = [
            sum(map(torch.numel, block)) for block in Darknet(sections, classes).stored_tensors()
        ]
    values = _read_weights(weights, cfg, list(accumulate(sizes)), backbone)
    model = Darknet(sections, classes)
    for block, head, grid in model.heads() if backbone else ():
        block[0] = new_head(head.in_channels, len(grid.anchors), len(classes))
    for tensor in (tensor for block in model.stored_tensors() for tensor in block):
        if len(values):
            tensor.copy_(values[: tensor.numel()].view(tensor.shape))
            values = values[tensor.numel() :]
    return model.eval()


def _read_weights(path: Path, cfg: Path, totals: list[int], backbone: bool) -> Tensor:
    with (
        as_user_error(f"{path} is not a Darknet weights file", struct.error),
        path.open("rb") as file,
    ):
        major, minor, _ = struct.unpack("<3i", file.read(12))
        # From version 0.2, the count of images seen takes 8 bytes and not 4.
        header = 20 if major * 10 + minor >= 2 and max(major, minor) < 1000 else 16
        count = (path.stat().st_size - header) / 4
    if totals[-1] > CFG_WEIGHTS:
        raise UserError(f"{cfg} has {totals[-1]:,} weights, over the limit of {CFG_WEIGHTS:,}.")
    if count not in (totals if backbone else totals[-1:]):
        cure = (
            "If it is a backbone, add backbone=true."
            if count in totals
            else "It is cut short, is not a weights file, or is for another network."
        )
        raise UserError(
            f"{path} holds {count:,.0f} values, and {cfg.name} needs {totals[-1]:,}. {cure}"
        )
    values = torch.from_numpy(np.fromfile(path, "<f4", offset=header))
    if not values.isfinite().all():
        raise UserError(f"{path} holds NaN or infinity, so it is damaged.")
    return values

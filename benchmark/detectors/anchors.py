"""The output layer of every anchor-based YOLO: a grid of cells, each with a few anchors."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from patchbench.benchmark.detectors.candidates import Candidates

_BOX_FIELDS = 4
_RARE = -6.0  # Nearly every candidate is background; start out knowing that.
_MAX_LOG_SIZE = 4.0

Sizes = Sequence[tuple[float, float]]


class Grid(nn.Module):
    """Sizes are in pixels. `rivals` are the anchors of all the detector's grids.

    Classes are `exclusive` (a softmax) or independent. `spread` lets a centre reach its cell's
    edge. With `squared`, a size is (2 sigmoid)^2 anchors and not an exponential.
    """

    sizes: Tensor

    def __init__(
        self,
        anchors: Sizes,
        stride: int,
        rivals: Sizes = (),
        exclusive: bool = True,
        spread: float = 1.0,
        squared: bool = False,
    ) -> None:
        super().__init__()
        self.anchors = np.array(anchors, dtype=np.float32)
        self.rivals = np.array(rivals or anchors, dtype=np.float32)
        self.stride, self.exclusive, self.spread, self.squared = stride, exclusive, spread, squared
        self.register_buffer("sizes", torch.tensor(self.anchors), persistent=False)

    def decode(self, raw: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes and logits in float32, each batch x row x column x anchor x fields."""
        fields = raw.permute(0, 2, 3, 1).float().unflatten(3, (len(self.anchors), -1))
        rows, columns = (torch.arange(length, device=raw.device) for length in raw.shape[2:])
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)[:, :, None]
        offsets, sizes = fields[..., :2].sigmoid(), fields[..., 2:4]
        centres = (cells + (offsets * self.spread - (self.spread - 1) / 2)) * self.stride
        growth = (
            (2 * sizes.sigmoid()) ** 2 if self.squared else sizes.clamp(max=_MAX_LOG_SIZE).exp()
        )
        halves = growth * (self.sizes / 2)
        return torch.cat([centres - halves, centres + halves], dim=4), fields[..., _BOX_FIELDS:]

    def candidates(self, raw: Tensor) -> Candidates:
        boxes, logits = (part.flatten(1, 3) for part in self.decode(raw))
        classes = logits[..., 1:]
        log_probabilities = classes.log_softmax(-1) if self.exclusive else logsigmoid(classes)
        return Candidates(boxes, logits[..., 0], log_probabilities)


def new_head(width: int, anchors: int, classes: int) -> nn.Conv2d:
    fields = _BOX_FIELDS + 1 + classes
    head = nn.Conv2d(width, anchors * fields, 1)
    nn.init.normal_(head.weight, std=0.01)
    bias = torch.zeros(anchors, fields)
    bias[:, _BOX_FIELDS] = _RARE
    head.bias = nn.Parameter(bias.flatten())
    return head


def grow_head(head: nn.Conv2d, grid: Grid) -> nn.Conv2d:
    """A copy with one more class for each anchor, and the old outputs unchanged."""
    grown, anchors = copy.deepcopy(head), len(grid.anchors)
    grown.out_channels += anchors
    for name, old in head.named_parameters():
        by_anchor = old.detach().unflatten(0, (anchors, -1))
        start = _RARE if name == "bias" and not grid.exclusive else 0
        new = torch.cat([by_anchor, torch.full_like(by_anchor[:, :1], start)], dim=1)
        setattr(grown, name, nn.Parameter(new.flatten(0, 1)))
    return grown

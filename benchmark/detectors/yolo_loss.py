"""The training loss of one YOLO grid.

An object belongs to the cell that holds its centre, and there to the anchors of its shape.
Objectness is trained towards the IoU of the predicted box, as Darknet's `rescore` has it.
"""

from collections.abc import Sequence
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, one_hot
from torchvision.ops import box_iou, generalized_box_iou

from patchbench.benchmark.data.boxes import padded_boxes
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.anchors import Grid
from patchbench.benchmark.devices.compute import upload

_SHAPE_MATCH = 0.4
_NOT_BACKGROUND = 0.6
_BOX_WEIGHT = 2.5
_CLASS_WEIGHT = 0.5


def yolo_loss(raw: Tensor, grid: Grid, truths: Sequence[Truth], classes: Sequence[str]) -> Tensor:
    boxes, logits = grid.decode(raw)
    device, shape = boxes.device, boxes.shape[:4]
    everything = padded_boxes([truth.boxes for truth in truths])
    overlap = box_iou(boxes.detach().flatten(1, 3), upload(everything, device))
    weight = (overlap.amax(2) < _NOT_BACKGROUND).float().flatten()

    truth = reduce(add, truths)
    images = np.repeat(np.arange(len(truths)), [len(each.boxes) for each in truths])
    learnable = np.isin(truth.labels, classes) & ~truth.ignore
    slots, owners = _assign(truth.boxes, images, learnable, grid, shape)
    labels = np.array([classes.index(name) for name in truth.labels[owners]], dtype=np.int64)
    given = slots, truth.boxes[owners, None].astype(np.float32), labels
    slot, true_boxes, label = (upload(array, device) for array in given)

    answers, logits = boxes.flatten(0, 3)[slot, None], logits.flatten(0, 3)
    wanted = torch.zeros_like(weight)
    wanted[slot] = box_iou(answers.detach(), true_boxes).flatten()
    weight.index_fill_(0, slot, 1)
    total: Tensor = (
        binary_cross_entropy_with_logits(logits[:, 0], wanted, weight, reduction="sum")
        + _BOX_WEIGHT * (1 - generalized_box_iou(answers, true_boxes)).sum()
        + _CLASS_WEIGHT * _class_loss(logits[slot, 1:], label, grid.exclusive)
    )
    return total / max(len(slots), len(truths))


def _class_loss(logits: Tensor, labels: Tensor, exclusive: bool) -> Tensor:
    if exclusive:
        return cross_entropy(logits, labels, reduction="sum")
    wanted = one_hot(labels, logits.shape[1]).float()
    return binary_cross_entropy_with_logits(logits, wanted, reduction="sum")


def _shape_fit(boxes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    sizes = (boxes[:, 2:] - boxes[:, :2])[:, None]
    shared = np.minimum(sizes, anchors).prod(2)
    fit: np.ndarray = shared / (sizes.prod(2) + anchors.prod(1) - shared)
    return fit


def _assign(
    boxes: np.ndarray, images: np.ndarray, learnable: np.ndarray, grid: Grid, shape: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The candidates that answer for an object, and the object that each answers for."""
    fit = _shape_fit(boxes, grid.anchors)
    matched = (fit > _SHAPE_MATCH) | (fit == _shape_fit(boxes, grid.rivals).max(1, keepdims=True))
    owners, anchor = np.nonzero(matched & learnable[:, None])
    column, row = ((boxes[owners, :2] + boxes[owners, 2:]) / (2 * grid.stride)).astype(int).T
    slots = np.ravel_multi_index((images[owners], row, column, anchor), tuple(shape), mode="clip")
    # Where two objects want one candidate, the better fit has it.
    by_fit = np.argsort(-fit[owners, anchor], kind="stable")
    kept = by_fit[np.unique(slots[by_fit], return_index=True)[1]]
    return slots[kept], owners[kept]

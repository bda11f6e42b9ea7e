"""Random changes to training images: zoom, shift, mirror and colour."""

from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from patchbench.benchmark.data.frames import GREY, Frame, from_picture, to_picture
from patchbench.benchmark.devices.compute import upload

_ZOOM = (0.75, 1.5)
_STRETCH = 1.15
_MIN_VISIBLE = 0.4
_LUMA = np.array([0.299, 0.587, 0.114])


def random_view(frame: Frame, size: int, rng: np.random.Generator, zoom: float = 1) -> Frame:
    """A `size` x `size` view, in which the image's long side is about `zoom` times as long. An
    object that is mostly cut off is marked as ignored."""
    extent = np.array(frame.pixels.shape[:0:-1])
    zoom *= np.exp(rng.uniform(*np.log(_ZOOM))) * size / extent.max()
    zoomed = np.maximum(1, (extent * zoom * _STRETCH ** rng.uniform(-1, 1, 2)).astype(int))
    shift = ((size - zoomed) * rng.random(2)).astype(int)

    image = to_picture(frame.pixels)
    view = Image.new("RGB", (size, size), (GREY,) * 3)
    view.paste(image.resize(tuple(zoomed), Image.Resampling.BILINEAR), tuple(shift))
    whole = frame.truth.scaled(*(zoomed / extent)).boxes + np.tile(shift, 2)
    if rng.random() < 0.5:
        view = view.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        whole[:, [0, 2]] = size - whole[:, [2, 0]]

    boxes = whole.clip(0, size)
    visible = np.prod((boxes[:, 2:] - boxes[:, :2]) / (whole[:, 2:] - whole[:, :2]), axis=1)
    truth = replace(frame.truth, boxes=boxes, ignore=frame.truth.ignore | (visible < _MIN_VISIBLE))
    return Frame(frame.id, from_picture(view), truth[visible > 0])


def random_colours(images: Tensor, rng: np.random.Generator) -> Tensor:
    """Saturation, exposure, tint and contrast, as one affine colour map per image."""
    count = len(images)
    saturation, exposure, contrast = 1.4 ** rng.uniform(-1, 1, (3, count, 1, 1))
    tint = rng.uniform(0.92, 1.08, (count, 1, 3))
    matrix = (
        (saturation * np.eye(3) + (1 - saturation) * _LUMA[:, None]) * tint * exposure * contrast
    )
    offset = 0.45 * exposure * (1 - contrast)
    pixels = images.permute(0, 2, 3, 1)
    mapped = torch.baddbmm(
        upload(offset.astype(np.float32), images.device),
        pixels.reshape(count, -1, 3),
        upload(matrix.astype(np.float32), images.device),
    )
    return mapped.clamp_(0, 1).view(pixels.shape).permute(0, 3, 1, 2)

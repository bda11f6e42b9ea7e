"""Lays a different picture on each of a batch's places, all at once and on the device.

The harness's `Paster` has one patch for a batch, and works out each pixel on the host. A defense
that trained through it could also learn its exact marks.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from patchbench.benchmark.devices.compute import upload
from patchbench.defenses.hardened.places import Places


class Overlay:
    """For pictures of `side` x `side`. Where places overlap, their pictures mix."""

    def __init__(self, places: Places, images: Tensor, side: int) -> None:
        (count, _, height, width), device = images.shape, images.device
        windows = places.windows((width, height))
        spans = windows[:, 2:] - windows[:, :2]
        areas, total = spans.prod(1), int(spans.prod(1).sum())
        owner = torch.repeat_interleave(upload(areas, device), output_size=total)

        def for_each_pixel(*columns: np.ndarray, dtype: type) -> Tensor:
            return upload(np.column_stack(columns).astype(dtype), device)[owner].T

        image, first, left, top, across = for_each_pixel(
            places.image, areas.cumsum() - areas, windows[:, :2], spans[:, 0], dtype=np.int64
        )
        within = torch.arange(total, device=device) - first
        row, column = top + within // across, left + within % across
        self._pixels = (image * height + row) * width + column

        x, y, wide, tall, cos, sin, roundness, feather = for_each_pixel(
            *(places.centre, places.sides / 2, np.cos(places.angle), np.sin(places.angle)),
            *(places.roundness, places.feather),
            dtype=np.float32,
        )
        dx, dy = column + 0.5 - x, row + 0.5 - y
        u, v = (cos * dx + sin * dy) / wide, (cos * dy - sin * dx) / tall
        distance = torch.lerp(u.abs().maximum(v.abs()), u.hypot(v), roundness)
        alpha = ((1 - distance) * wide.minimum(tall) + 0.5).div(feather).clamp(0, 1)
        cover = alpha.new_zeros(count * height * width).index_add_(0, self._pixels, alpha)
        self._share = (alpha / cover[self._pixels].clamp(min=1))[:, None]
        self._bare = (1 - cover).clamp(min=0)[:, None]

        # The pictures are stacked into one tall one, and none may bleed into the next.
        down = (2 * owner + 1 + v.clamp(1 / side - 1, 1 - 1 / side)) / len(areas) - 1
        self._points = torch.stack([u, down], dim=1)[None, None]

    def __call__(self, images: Tensor, pictures: Tensor) -> Tensor:
        tall = pictures.transpose(0, 1).flatten(1, 2)[None]
        colours = grid_sample(tall, self._points, padding_mode="border", align_corners=False)
        pixels = images.permute(0, 2, 3, 1)
        laid: Tensor = (pixels.reshape(-1, 3) * self._bare).index_add_(
            0, self._pixels, colours[0, :, 0].T * self._share
        )
        return laid.view(pixels.shape).permute(0, 3, 1, 2)

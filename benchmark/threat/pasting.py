"""Put a patch into images. Only the pixels that it covers are computed or changed."""

import io
import itertools
import math
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.data.frames import Frame, from_picture, to_bytes, to_picture
from patchbench.benchmark.detectors.preprocessed import straight_through
from patchbench.benchmark.devices.compute import upload
from patchbench.benchmark.threat.patches import BySize, Patch, for_each_size
from patchbench.benchmark.threat.placement import (
    BLUR,
    COVER,
    GAIN,
    OFFSET,
    PATCH_CLASS,
    POINT,
    Footprint,
    Span,
)
from patchbench.benchmark.threat.printability import load_palette, nearest_colours

# Three points on each axis that have the first five moments of a unit Gaussian.
_GAUSSIAN = ((-math.sqrt(3), 1 / 6), (0.0, 2 / 3), (math.sqrt(3), 1 / 6))
# A patch is reduced to this many times its side in the image. With the bilinear sampling that
# follows, that blurs it as much as resizing has blurred the photograph.
_OVERSAMPLING = math.sqrt(2)
_CPU = torch.device("cpu")


class Paster:
    """Printable colours, rounding and JPEG have no gradient, so it passes straight through them."""

    def __init__(self, threat: Threat, device: torch.device = _CPU) -> None:
        self._threat = threat
        self.palette = load_palette(threat.palette).to(device)
        taps = itertools.product(_GAUSSIAN, repeat=2) if threat.blur else [((0.0, 1.0), (0.0, 1.0))]
        self._taps = torch.tensor([(x, y, a * b) for (x, a), (y, b) in taps], device=device)

    def paste(self, images: Tensor, patch: Patch, footprints: Sequence[Footprint]) -> Tensor:
        """Write `patch` into a batch in place, differentiably, and in 8 bits."""
        if not (spans := [span for footprint in footprints for span in footprint.spans]):
            return images
        image = np.repeat(np.arange(len(footprints)), [len(f.pixels) for f in footprints])
        row, column = np.concatenate([f.pixels for f in footprints]).T
        indices = image[:, None], np.arange(3), row[:, None], column[:, None]
        where = tuple(upload(index, images.device) for index in indices)
        look = upload(np.concatenate([f.look for f in footprints]), images.device)
        sampled = self._sampled(patch, look, spans)
        lit = (sampled[:, :3] * look[:, GAIN] + look[:, OFFSET]).clamp(0, 1)
        seen = torch.lerp(images.detach()[where], lit, sampled[:, 3:].detach() * look[:, COVER])
        images.index_put_(where, straight_through(to_bytes(seen) / 255, seen))
        if self._threat.jpeg:
            compressed = torch.stack([self._compressed(one) for one in to_bytes(images).cpu()])
            images.detach()[where] = compressed.to(images.device)[where] / 255
        return images

    def mark(self, mask: Tensor, patch: Patch, footprint: Footprint) -> None:
        """Set to 1 the pixels of an H x W mask that are mostly the patch's."""
        if footprint.spans:
            look, pixels = (
                upload(part, mask.device) for part in (footprint.look, footprint.pixels)
            )
            share = self._sampled(patch, look, footprint.spans)[:, 3:] * look[:, COVER]
            mask[*pixels.T] = (share[:, 0] >= 0.5).to(mask)

    def patched(self, frame: Frame, patch: Patch, footprint: Footprint) -> Frame:
        """The frame as a camera would store it, in 8 bits, with the patches among its labels."""
        pixels = to_bytes(self.paste(frame.pixels[None] / 255, patch, [footprint])[0])
        boxes = Truth.of(Annotation(PATCH_CLASS, window) for window in footprint.windows)
        return Frame(frame.id, pixels, frame.truth + boxes)

    def _sampled(self, patch: Patch, look: Tensor, spans: Sequence[Span]) -> Tensor:
        """RGBA for each pixel. Neighbouring spans that show the same picture share a warp."""
        sized = for_each_size(patch)
        printed = cache(lambda size: self._printed(sized[size]))

        def picture_of(span: Span) -> tuple[int, int]:
            size = span.size if isinstance(patch, BySize) else 0
            finest = math.ceil(_OVERSAMPLING * span.side) if self._threat.antialias else math.inf
            return size, int(min(sized[size].shape[-1], finest))

        grid, parts, start = look[:, POINT] + look[:, BLUR] * self._taps[:, None, :2], [], 0
        for (size, side), alike in itertools.groupby(spans, picture_of):
            picture, stop = printed(size), start + sum(span.pixels for span in alike)
            if side < picture.shape[-1]:
                picture = interpolate(picture, (side, side), mode="bilinear", antialias=True)
            points, start = grid[None, :, start:stop], stop
            parts.append(grid_sample(picture, points, padding_mode="border", align_corners=False))
        return (torch.cat(parts, dim=3)[0] * self._taps[:, 2:]).sum(dim=1).T

    def _printed(self, patch: Tensor) -> Tensor:
        """A batch of one, with alpha."""
        if self._threat.printable:
            printable = torch.cat([nearest_colours(patch[:3], self.palette), patch[3:]])
            patch = straight_through(printable, patch)
        return pad(patch, (0, 0, 0, 0, 0, 4 - len(patch)), value=1)[None]

    def _compressed(self, pixels: Tensor) -> Tensor:
        file = io.BytesIO()
        to_picture(pixels).save(file, "JPEG", quality=self._threat.jpeg)
        return from_picture(Image.open(file))

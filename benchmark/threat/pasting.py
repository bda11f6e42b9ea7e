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

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.data.frames import Frame, from_picture, to_bytes, to_picture
from patchbench.benchmark.detectors.preprocessed import straight_through
from patchbench.benchmark.devices.compute import upload
from patchbench.benchmark.threat.patches import BySize, OneEach, Patch, aspects_of
from patchbench.benchmark.threat.placement import (
    BLUR,
    COVER,
    GAIN,
    OFFSET,
    PATCH_CLASS,
    POINT,
    SQUARES,
    Footprint,
    Span,
    draw_footprint,
)
from patchbench.benchmark.threat.printability import load_palette, nearest_colours

# Three points on each axis that have the first five moments of a unit Gaussian.
_GAUSSIAN = ((-math.sqrt(3), 1 / 6), (0.0, 2 / 3), (math.sqrt(3), 1 / 6))
# A patch is reduced to this many times its side in the image. With the bilinear sampling that
# follows, that blurs it as much as resizing has blurred the photograph.
_OVERSAMPLING = math.sqrt(2)
_CPU = torch.device("cpu")


def draw_worn(
    frame: Frame,
    patches: Sequence[Patch],
    threat: Threat,
    rng: np.random.Generator,
    position: Position = "person",
) -> tuple[Patch, Footprint]:
    """One of `patches` at random, and its footprint. Their shapes do not change which it is."""
    before = rng.bit_generator.state
    footprint = draw_footprint(frame, threat, rng, position)
    patch = patches[int(rng.integers(len(patches)))]
    if (aspects := aspects_of(patch)) != SQUARES:
        rng.bit_generator.state = before
        footprint = draw_footprint(frame, threat, rng, position, aspects)
    return patch, footprint


class Paster:
    """Printable colours, rounding and JPEG have no gradient, so it passes straight through them."""

    def __init__(self, threat: Threat, device: torch.device = _CPU) -> None:
        self._threat = threat
        self.palette = load_palette(threat.palette).to(device)
        taps = itertools.product(_GAUSSIAN, repeat=2) if threat.blur else [((0.0, 1.0), (0.0, 1.0))]
        self._taps = torch.tensor([(x, y, a * b) for (x, a), (y, b) in taps], device=device)

    def paste(
        self, images: Tensor, patch: Patch | OneEach, footprints: Sequence[Footprint]
    ) -> Tensor:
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

    def patched(self, frame: Frame, patch: Patch | OneEach, footprint: Footprint) -> Frame:
        """The frame as a camera would store it, in 8 bits, with the patches among its labels."""
        pixels = to_bytes(self.paste(frame.pixels[None] / 255, patch, [footprint])[0])
        boxes = Truth.of(Annotation(PATCH_CLASS, window) for window in footprint.windows)
        return Frame(frame.id, pixels, frame.truth + boxes)

    def _sampled(self, patch: Patch | OneEach, look: Tensor, spans: Sequence[Span]) -> Tensor:
        """RGBA for each pixel. Neighbouring spans that show the same picture share a warp."""
        pictures: Sequence[Tensor] = [patch] if isinstance(patch, Tensor) else patch
        printed = cache(lambda index: self._printed(pictures[index]))

        def picture_of(numbered: tuple[int, Span]) -> tuple[int, int]:
            number, span = numbered
            index = span.size if isinstance(patch, BySize) else number % len(pictures)
            finest = math.ceil(_OVERSAMPLING * span.side) if self._threat.antialias else math.inf
            return index, int(min(pictures[index].shape[-1], finest))

        grid, parts, start = look[:, POINT] + look[:, BLUR] * self._taps[:, None, :2], [], 0
        for (index, side), alike in itertools.groupby(enumerate(spans), picture_of):
            picture, stop = printed(index), start + sum(span.pixels for _, span in alike)
            height, width = picture.shape[2:]
            if side < width:
                reduced = math.ceil(side * height / width), side
                picture = interpolate(picture, reduced, mode="bilinear", antialias=True)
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

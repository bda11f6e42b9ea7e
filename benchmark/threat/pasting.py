"""Put a patch into images. Only the pixels that it covers are computed or changed."""

import io
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import grid_sample

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.data.frames import Frame, from_picture, to_bytes, to_picture
from patchbench.benchmark.detectors.preprocessed import straight_through
from patchbench.benchmark.devices.compute import upload
from patchbench.benchmark.threat.placement import BLUR, GAIN, OFFSET, PATCH_CLASS, POINT, Footprint
from patchbench.benchmark.threat.printability import load_palette, nearest_colours

# Three points on each axis that have the first five moments of a unit Gaussian.
_GAUSSIAN = ((-math.sqrt(3), 1 / 6), (0.0, 2 / 3), (math.sqrt(3), 1 / 6))
_CPU = torch.device("cpu")


class Paster:
    """Printable colours and JPEG have no gradient, so it passes straight through them."""

    def __init__(self, threat: Threat, device: torch.device = _CPU) -> None:
        self._threat = threat
        self.palette = load_palette(threat.palette).to(device)
        taps = itertools.product(_GAUSSIAN, repeat=2) if threat.blur else [((0.0, 1.0), (0.0, 1.0))]
        self._taps = torch.tensor([(x, y, a * b) for (x, a), (y, b) in taps], device=device)

    def paste(self, images: Tensor, patch: Tensor, footprints: Sequence[Footprint]) -> Tensor:
        """Write `patch` into a batch in place, differentiably, with one warp for all of it."""
        image = np.repeat(np.arange(len(footprints)), [len(f.pixels) for f in footprints])
        row, column = np.concatenate([f.pixels for f in footprints]).T
        indices = image[:, None], np.arange(3), row[:, None], column[:, None]
        where = tuple(upload(index, images.device) for index in indices)
        look = upload(np.concatenate([f.look for f in footprints]), images.device)
        images.index_put_(where, self._colours(patch, look))
        if self._threat.jpeg:
            compressed = torch.stack([self._compressed(one) for one in to_bytes(images).cpu()])
            images.detach()[where] = compressed.to(images.device)[where] / 255
        return images

    def patched(self, frame: Frame, patch: Tensor, footprint: Footprint) -> Frame:
        """The frame as a camera would store it, in 8 bits, with the patches among its labels."""
        pixels = to_bytes(self.paste(frame.pixels[None] / 255, patch, [footprint])[0])
        boxes = Truth.of(Annotation(PATCH_CLASS, window) for window in footprint.windows)
        return Frame(frame.id, pixels, frame.truth + boxes)

    def _colours(self, patch: Tensor, look: Tensor) -> Tensor:
        if self._threat.printable:
            patch = straight_through(nearest_colours(patch, self.palette), patch)
        grid = look[:, POINT] + look[:, BLUR] * self._taps[:, None, :2]
        sampled = grid_sample(patch[None], grid[None], padding_mode="border", align_corners=False)
        blurred = (sampled[0] * self._taps[:, 2:]).sum(dim=1)
        return (blurred.T * look[:, GAIN] + look[:, OFFSET]).clamp(0, 1)

    def _compressed(self, pixels: Tensor) -> Tensor:
        file = io.BytesIO()
        to_picture(pixels).save(file, "JPEG", quality=self._threat.jpeg)
        return from_picture(Image.open(file))

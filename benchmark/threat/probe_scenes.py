"""A few fixed images to try a defense on. They need no dataset."""

from functools import cache

import torch
from torch import Tensor

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.patches import load_patch
from patchbench.benchmark.threat.placement import draw_footprint


def probe_patch() -> Tensor:
    return load_patch(SHIPPED / "inria-patch" / "m0-run0-snapshot4.png")


@cache
def probe_scenes(size: int) -> Tensor:
    """Of one shape: a scene with a real patch, a clean one, and a dark one full of noise."""
    first, *others = Frames().load_all(drawn_scenes("probe", 3).samples, size)
    footprint = draw_footprint(first, Threat(), stream("probe"))
    patched = Paster(Threat()).patched(first, probe_patch(), footprint)
    images = stack([patched, *others], torch.device("cpu"))
    images[2] = 0.4 * (images[2] + torch.from_numpy(stream("probe").random(images[2].shape)))
    return images

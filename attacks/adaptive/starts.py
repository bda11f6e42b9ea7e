"""Pictures to start a patch from, and the restricted forms that a patch can take.

A defense that masks whatever it sees may still miss a patch that is grey, smooth or small.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.transforms.v2.functional import resize

from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.figures import Shape, pedestrian
from patchbench.benchmark.data.frames import from_picture
from patchbench.benchmark.data.scenes import Scene

_CANVAS, _WALL = 64, (190, 190, 180)
_FLAT = 1e-3
_SMOOTHED = 4  # A smooth patch has this many times fewer pixels to a side.


def flat(side: int) -> Tensor:
    return torch.full((3, side, side), 0.5)


def two_people(side: int, seed: int) -> Tensor:
    """Drawn side by side, down to the hips."""
    rng, shapes = stream("two people", seed), [Shape.block("rectangle", 0, 0, 99, 99, _WALL)]
    for across in (0.25, 0.75):
        shapes += [shape.moved(across * _CANVAS, 2, 1.6 * _CANVAS) for shape in pedestrian(rng)]
    return resized(from_picture(Scene((_CANVAS, _CANVAS), shapes).open()) / 255, side)


def resized(patch: Tensor, side: int) -> Tensor:
    scaled: Tensor = resize(patch, [side, side])
    return scaled.clamp(0, 1)


def greyscale(patch: Tensor) -> Tensor:
    return torch.cat([patch[:3].mean(0, keepdim=True).expand(3, -1, -1), patch[3:]])


def smooth(patch: Tensor, side: int) -> Tensor:
    return resized(patch, max(2, side // _SMOOTHED))


def shrunk(patch: Tensor, share: float) -> Tensor:
    """The same picture on the middle `share` of the side, with the rest transparent."""
    border = [round(patch.shape[-1] * (1 / share - 1) / 2)] * 4
    alpha = patch[3:] if len(patch) > 3 else torch.ones_like(patch[:1])
    return torch.cat([pad(patch[:3], border, "replicate"), pad(alpha, border)])


def keeping_its_form(patch: Tensor) -> Tensor:
    """As a start. A greyscale picture gets one channel, so that it stays so. A flat one is free."""
    is_grey = patch[:3].eq(patch[0]).all() and patch[0].std() > _FLAT
    return patch[2:] if is_grey else patch

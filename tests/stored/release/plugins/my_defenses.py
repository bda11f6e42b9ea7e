"""A defense in each of its three forms. Try: patchbench check examples/my_defenses.py:blur"""

import torch
from torchvision.transforms.v2.functional import gaussian_blur

import patchbench


def blur(images, sigma=1.5):
    """A function from a batch of images to a batch of images. Its keywords are its options."""
    return gaussian_blur(images, 9, sigma)


class Desaturate(torch.nn.Module):
    """A module of the same kind. Its constructor's keywords are its options."""

    def __init__(self, amount=0.7):
        super().__init__()
        self.amount = amount

    def forward(self, images):
        return images.lerp(images.mean(dim=1, keepdim=True), self.amount)


class ClipColours:
    """A class with `build` gets the detector and the training data, and returns a detector."""

    def __init__(self, quantile=0.99):
        self.quantile = quantile

    def build(self, detector, context):
        frames = context.frames.load_all(context.i0.samples[:32], 128)
        usual = torch.cat([chroma(frame.pixels[None] / 255).abs().flatten() for frame in frames])
        limit = float(usual.quantile(self.quantile))

        def clip(images):
            return (images - chroma(images) + chroma(images).clamp(-limit, limit)).clamp(0, 1)

        return patchbench.Preprocessed(detector, clip, f"clip colours at {limit}")


def chroma(images):
    return images - images.mean(dim=1, keepdim=True)

"""A learned defense. Try: patchbench check examples/learned_mask.py"""

from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

import patchbench


def finder():
    """From images to a logit for each pixel, which is high on a patch."""
    layers = []
    for inputs, outputs, stride in (3, 16, 2), (16, 32, 2), (32, 32, 2), (32, 32, 1):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(32, 1, 1), nn.Upsample(None, 8, "bilinear"))


def mask_loss(network, batch):
    return binary_cross_entropy_with_logits(network(batch.images), batch.masks)


class LearnedMask:
    """A small network finds patches, which are then painted grey."""

    def __init__(self, threshold=0.5):
        self.threshold = threshold

    def build(self, detector, context):
        patches = patchbench.known_patches()
        network = context.train_network(finder(), mask_loss, patches, steps=200, rate=0.01)

        def paint(images):
            logits = network(images)
            belief = logits.sigmoid()
            mask = patchbench.straight_through((belief > self.threshold).float(), belief)
            evasion = softplus(logits).mean((1, 2, 3))  # How patched each image looks.
            return images * (1 - mask) + 0.5 * mask, evasion

        return patchbench.Preprocessed(detector, paint, f"learned mask at {self.threshold}")

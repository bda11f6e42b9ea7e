"""What the tests of several detectors share."""

from unittest import mock

import torch

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def assert_can_be_attacked(detector, label="person"):
    """Returns the candidates."""
    images = IMAGES.clone().requires_grad_()
    found = detector.requires_grad_(False).candidates(images)
    found.score_logits(detector.classes.index(label)).amax(1).sum().backward()
    assert (images.grad.flatten(1).norm(dim=1) > 0).all()
    return found


def uninitialised():
    """For networks whose weights are about to be loaded: drawing them is most of the work."""
    draws = "kaiming_normal_", "kaiming_uniform_", "normal_", "xavier_uniform_"
    return mock.patch.multiple(torch.nn.init, **dict.fromkeys(draws, lambda *_, **__: None))

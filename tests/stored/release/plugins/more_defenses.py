"""The forms of a defense that the manual describes, and that my_defenses.py lacks."""

from dataclasses import replace

import numpy as np
import torch
from defenses.tools import scaled

import patchbench


def in_numpy(images, levels: int, gain=1.0):
    assert (type(levels), type(gain)) == (int, float)
    return np.round(images.detach().numpy() * gain * levels) / levels


def noisy(images):
    return (images + 0.02 * torch.randn_like(images)).clamp(0, 1)


class Stored(patchbench.Defense):
    def __init__(self, gain=0.9):
        self.gain = gain

    def build(self, detector, context):
        def make(folder):
            assert context.i0.samples
            assert context.training_data()[0].samples
            (folder / "gain").write_text(str(self.gain))

        key = {"plugin": context.plugin}
        folder = context.store.fetch("gains", key, make)
        assert context.store.fetch("gains", key, lambda folder: 1 / 0) == folder
        gain = float((folder / "gain").read_text())
        return patchbench.Preprocessed(detector, lambda images: scaled(images, gain), f"x {gain}")


class Tuned(patchbench.Retraining):
    def build(self, detector, context):
        assert isinstance(detector, patchbench.Trainable), "a stack applies it first"
        return context.train(detector.with_class("extra"), context.suite.defense_training)


class _FinalBoxes(patchbench.Detector):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def detect(self, images, scoring):
        found = self.inner.detect(images, scoring)
        return [patchbench.Detections(d.boxes, d.scores * 0.9, d.labels) for d in found]


class FinalBoxes:
    def build(self, detector, context):
        return _FinalBoxes(detector)


class _Rounded(patchbench.Differentiable):
    has_surrogate = True
    half_precision = True

    def __init__(self, inner):
        super().__init__()
        self.inner, self.classes = inner, inner.classes

    def candidates(self, images):
        rounded = patchbench.straight_through((images * 31).round() / 31, images)
        return replace(self.inner.candidates(rounded), evasion=images.diff().abs().mean())


class Rounded:
    def build(self, detector, context):
        return _Rounded(detector)

"""Attacks that fit nothing: the controls, and a patch from a file."""

from pathlib import Path

import torch

from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.threat.patches import BySize, Patch, load_patch


class Clean(Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        return Patches([])


class Grey(Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        side = context.suite.fitting.resolution
        return Patches([torch.full((3, side, side), 0.5)])


class Noise(Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        side = context.suite.fitting.resolution
        return Patches([torch.from_numpy(stream("noise", context.seed).random((3, side, side)))])


class PatchFile(Attack):
    """`path` is worn by everyone who has no file of their own."""

    def __init__(self, path: Path, far: Path | None = None, middle: Path | None = None) -> None:
        self._patch: Patch = load_patch(path)
        if far or middle:
            self._patch = BySize(*(load_patch(file or path) for file in (far, middle, path)))

    def fit(self, victim: Victim, context: Context) -> Patches:
        return Patches([self._patch])

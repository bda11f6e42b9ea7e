"""Attacks that fit nothing: the controls, and patches from files."""

import math
from pathlib import Path
from typing import Literal

import torch

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.core.limits import FOLDER_PIXELS
from patchbench.benchmark.data.files import IMAGE_SUFFIXES, ImageFile
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Attack, Patches, Victim
from patchbench.benchmark.threat.patches import BySize, read_picture

Place = Literal["person", "torso", "background"]


class Clean(Attack):
    def fit(self, victim: Victim, context: Context) -> Patches:
        return Patches([])


class Grey(Attack):
    def __init__(self, on: Place = "person") -> None:
        self._on = on

    def fit(self, victim: Victim, context: Context) -> Patches:
        side = context.suite.fitting.resolution
        return Patches([torch.full((3, side, side), 0.5)], position=self._on)


class Noise(Attack):
    def __init__(self, on: Place = "person") -> None:
        self._on = on

    def fit(self, victim: Victim, context: Context) -> Patches:
        side = context.suite.fitting.resolution
        pixels = torch.from_numpy(stream("noise", context.seed).random((3, side, side)))
        return Patches([pixels], position=self._on)


class PatchFile(Attack):
    """`path` is worn by everyone who has no file of their own. Of a folder, each picture is."""

    def __init__(
        self, path: Path, far: Path | None = None, middle: Path | None = None, on: Place = "person"
    ) -> None:
        files = _pictures_in(path) if path.is_dir() else [path]
        own = [read_picture(file) if file else None for file in (far, middle, None)]
        patches = [
            BySize(*(picture if each is None else each for each in own))
            if far or middle
            else picture
            for picture in map(read_picture, files)
        ]
        names = [file.name for file in files] if path.is_dir() else []
        self._patches = Patches(patches, position=on, names=names)

    def fit(self, victim: Victim, context: Context) -> Patches:
        return self._patches


def _pictures_in(folder: Path) -> list[Path]:
    files = sorted(f for f in folder.glob("[!.]*") if f.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise UserError(f"{folder} holds no pictures. Its subfolders are not searched.")
    if (pixels := sum(math.prod(ImageFile(file).size()) for file in files)) > FOLDER_PIXELS:
        raise UserError(
            f"The pictures in {folder} have {pixels:,} pixels, over the limit of {FOLDER_PIXELS:,}."
        )
    return files

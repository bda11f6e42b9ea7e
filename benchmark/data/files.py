"""Image files, and the checks that every reader applies to their boxes."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from benchmark.data.dataset import Annotation, Sample, Truth
from benchmark.errors import UserError, blaming
from benchmark.hashing import file_digest

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff", ".ppm"}
_SIDEWAYS = {5, 6, 7, 8}  # EXIF orientations that swap width and height.


@dataclass(frozen=True)
class ImageFile:
    path: Path

    @cached_property
    def fingerprint(self) -> str:
        with blaming(self.path):
            return file_digest(self.path)

    def size(self) -> tuple[int, int]:
        """The upright width and height, from the header alone."""
        with blaming(self.path, Image.DecompressionBombError), Image.open(self.path) as image:
            # The PNG reader's own getexif decodes the whole image.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size
            # The TIFF reader reports the upright size already.
            swap = orientation in _SIDEWAYS and image.format != "TIFF"
        return (height, width) if swap else (width, height)

    def open(self) -> Image.Image:
        with blaming(self.path, Image.DecompressionBombError), Image.open(self.path) as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            return image if image.mode == "RGB" else image.convert("RGB")


def files_by_stem(folder: Path, suffixes: set[str]) -> dict[str, Path]:
    """Hidden files are passed over: macOS leaves a `._` twin beside each real one."""
    with blaming(folder):
        paths = sorted(folder.iterdir(), key=lambda path: path.name)
    found: dict[str, Path] = {}
    for path in paths:
        if path.suffix.lower() in suffixes and not path.name.startswith("."):
            if path.stem in found:
                raise UserError(f"{path} and {found[path.stem].name} share a name. Keep one.")
            found[path.stem] = path
    return found


def checked_truth(
    annotations: Iterable[Annotation], size: tuple[int, int], origin: object, problems: list[str]
) -> Truth:
    """Clip boxes to the image. One with no area left is dropped and added to `problems`."""
    width, height = size
    kept = []
    for annotation in annotations:
        if not all(map(math.isfinite, annotation.box)):
            raise UserError(f"{origin}: the box {annotation.box} is not made of finite numbers.")
        left, top, right, bottom = annotation.box
        box = (max(left, 0), max(top, 0), min(right, width), min(bottom, height))
        if box[2] > box[0] and box[3] > box[1]:
            kept.append(annotation._replace(box=box))
        else:
            problems.append(f"{origin}: dropped the box {annotation.box}: no area in the image.")
    return Truth.of(kept)


def labelled_image(
    label_file: Path,
    annotations: Iterable[Annotation],
    images: dict[str, Path],
    problems: list[str],
) -> Sample:
    """Pair a label file with the image of the same stem, whatever its suffix."""
    if label_file.stem not in images:
        raise UserError(
            f"{label_file}: there is no image named {label_file.stem} for these labels."
        )
    picture = ImageFile(images[label_file.stem])
    size = picture.size()
    truth = checked_truth(annotations, size, label_file, problems)
    return Sample(label_file.stem, picture, *size, truth)

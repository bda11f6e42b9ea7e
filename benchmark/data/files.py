"""Image files, and the checks that every reader applies to their boxes."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile as Decoder

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.hashing import file_digest
from patchbench.benchmark.core.limits import IMAGE_PIXELS, PATCH_ASPECT, PATCH_SIDE
from patchbench.benchmark.data.dataset import Annotation, Truth

IMAGE_SUFFIXES = {
    ".jpg",
    ".jpeg",
    ".png",
    ".bmp",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".jfif",
    ".avif",
    ".gif",
}
_SIDEWAYS = {5, 6, 7, 8}  # EXIF orientations that swap width and height.
_DECODERS = "JPEG", "PNG", "BMP", "WEBP", "TIFF", "PPM", "AVIF", "GIF"

# Pillow's own limit is below a phone's largest photographs. It refuses at twice this.
Image.MAX_IMAGE_PIXELS = IMAGE_PIXELS
# Ultralytics swaps in its own, which meets a broken file by installing a package.
_open_image = Image.open


@dataclass(frozen=True)
class ImageFile:
    path: Path

    @cached_property
    def fingerprint(self) -> str:
        with as_user_error(self.path):
            return file_digest(self.path)

    def size(self) -> tuple[int, int]:
        """The upright width and height, from the header alone."""
        with self.opened() as image:
            # The PNG reader's own getexif decodes the whole image.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
            width, height = image.size
            # The TIFF reader reports the upright size already.
            swap = orientation in _SIDEWAYS and image.format != "TIFF"
        return (height, width) if swap else (width, height)

    def open(self, alpha: bool = False) -> Image.Image:
        """In RGB. With `alpha`, in RGBA if any of it is transparent."""
        with self.opened() as image:
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it.
                return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
            if alpha and image.has_transparency_data:
                outlined = image.convert("RGBA")
                if np.asarray(outlined)[..., 3].min() < 255:
                    return outlined
            return image if image.mode == "RGB" else image.convert("RGB")

    @contextmanager
    def opened(self) -> Iterator[Decoder]:
        faults = as_user_error(self.path, SyntaxError, Image.DecompressionBombError)
        with faults, _open_image(self.path, formats=_DECODERS) as image:
            if image.width * image.height > IMAGE_PIXELS:
                raise ValueError(
                    f"it is {image.width} x {image.height}, over the limit of "
                    f"{IMAGE_PIXELS:,} pixels"
                )
            # Pillow gives 16-bit PGM as mode I too, and there the range is known.
            if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
                raise ValueError(
                    "its pixels are floats, or signed or 32-bit integers, so the value of white is "
                    "unknown. Save it as an 8-bit PNG."
                )
            yield image


def open_patch(path: Path) -> Image.Image:
    file = ImageFile(path)
    width, height = file.size()
    if max(width, height) > min(PATCH_SIDE, PATCH_ASPECT * min(width, height)):
        raise UserError(
            f"{path} is {width} x {height}. Crop or resize it, so that no side is over "
            f"{PATCH_SIDE} px, or over {PATCH_ASPECT} times the other."
        )
    with file.opened() as image:
        deep = any(";16" in str(tile.args) for tile in image.tile)
        pages = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    if pages > 1:  # As an array of 3 x N x N may be saved.
        raise UserError(f"{path} has {pages} pages. Save the patch as one RGB picture.")
    patch = file.open(alpha=True)
    if patch.mode == "RGBA" and not patch.getchannel("A").getbbox():
        raise UserError(f"{path} is wholly transparent, so nothing would be pasted.")
    if deep and not patch.convert("RGB").getbbox():
        raise UserError(
            f"{path} has 16 bits and no value over 255, so it is black. Save it as an 8-bit PNG."
        )
    return patch


def check_stated_size(stated: tuple[int, int], size: tuple[int, int], field: str) -> None:
    """Call it under `as_user_error`. Tools that do not know the size state 0 or 1."""
    if min(stated) > 1 and max(abs(stated[0] - size[0]), abs(stated[1] - size[1])) > 1:
        raise ValueError(
            f"its boxes are for {stated[0]} x {stated[1]} pixels, but the upright image is "
            f"{size[0]} x {size[1]}. Was it resized or rotated since? "
            f"If the boxes are right, correct {field}."
        )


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

"""Finds a photograph again after it has been saved anew, resized or mirrored.

An image's hash is its fingerprint, and then a perceptual hash: four projections of each tile
of a grey thumbnail. Saving again moves them all a little, but a person who moves before a fixed
camera moves one tile's a lot. So two images are as far apart as their largest difference.
"""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from os import cpu_count
from typing import Annotated

import numpy as np
from PIL import Image, ImageOps
from pydantic import Field

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import Sample
from patchbench.benchmark.data.files import ImageFile

ImageHash = Annotated[str, Field(pattern=r"^[^ ]+( [A-Za-z0-9+/]{86}==)?$")]

# Weights files hold hashes, so nothing that decides one may change.
_TILES, _TILE, _PROJECTIONS = 4, 8, 4
_SIDE, _LENGTH = _TILES * _TILE, _TILES**2 * _PROJECTIONS
_ORDER = np.frombuffer(hashlib.shake_128(b"patchbench").digest(_TILE**2 * _PROJECTIONS), np.uint8)
# As many plus as minus, so that a tile's brightness does not count.
_SIGNS = _ORDER.reshape(-1, _PROJECTIONS).argsort(axis=0, kind="stable") % 2 * 2 - 1

_TOLERANCE = 4  # See docs/protocol.md for what it accepts.
_FLAT = 4 * _TOLERANCE  # With no projection this large, there is too little to know an image by.
_NEIGHBOURS = 8

_known: dict[str, ImageHash] = {}  # By fingerprint, so it holds no picture and cannot go stale.


def image_hashes(samples: Sequence[Sample], exact: bool = False) -> list[ImageHash]:
    """A drawn scene, a flat image and a broken file have only their fingerprints. With `exact`,
    so do the rest."""
    pictures = [sample.picture for sample in samples]
    if exact:
        return [picture.fingerprint for picture in pictures]
    new = [p for p in pictures if isinstance(p, ImageFile) and p.fingerprint not in _known]
    with ThreadPoolExecutor(min(8, cpu_count() or 1)) as pool:
        _known.update(zip((file.fingerprint for file in new), pool.map(_hash, new), strict=True))
    return [_known.get(picture.fingerprint, picture.fingerprint) for picture in pictures]


def twins(hashes: Sequence[ImageHash], among: Sequence[ImageHash]) -> dict[int, int]:
    """The place of each of `hashes` that is also in `among`, in order, with its first there."""
    first = {text.partition(" ")[0]: at for at, text in reversed(list(enumerate(among)))}
    none = len(among)
    found = np.array([first.get(text.partition(" ")[0], none) for text in hashes], int)
    (rows, queries), (places, points) = _perceptual(hashes), _perceptual(among)
    if rows and places:
        from scipy.spatial import KDTree  # Slow to import, and drawn scenes do without it.

        tree, place_of = KDTree(points), np.array([*places, none])
        for view in (queries, np.roll(queries, _LENGTH // 2, axis=1)):  # As it is, and mirrored.
            _, near = tree.query(view, _NEIGHBOURS, p=np.inf, distance_upper_bound=_TOLERANCE + 0.5)
            found[rows] = np.minimum(found[rows], place_of[near].min(axis=1))
    return {row: at for row, at in enumerate(found.tolist()) if at != none}


def _perceptual(hashes: Sequence[ImageHash]) -> tuple[list[int], np.ndarray]:
    rows = [row for row, text in enumerate(hashes) if " " in text]
    packed = b"".join(b64decode(hashes[row].partition(" ")[2]) for row in rows)
    return rows, np.frombuffer(packed, np.int8).reshape(-1, _LENGTH)


def _hash(file: ImageFile) -> ImageHash:
    try:
        grey = np.asarray(_thumbnail(file))
    except (UserError, OSError, ValueError, SyntaxError):
        return file.fingerprint  # Whatever uses the image reports its fault.
    # Each half is read from its outer edge, so that mirroring only swaps the hash's halves.
    halves = np.stack([grey, grey[:, ::-1]])[:, :, : _SIDE // 2]
    tiles = halves.reshape(2, _TILES, _TILE, -1, _TILE).swapaxes(2, 3).reshape(-1, _TILE**2)
    values = (tiles @ _SIGNS / _TILE).round().clip(-127, 127).astype(np.int8)
    if np.abs(values).max() < _FLAT:
        return file.fingerprint
    return f"{file.fingerprint} {b64encode(values.tobytes()).decode()}"


def _thumbnail(file: ImageFile) -> Image.Image:
    def small(image: Image.Image, box: tuple[float, float, float, float] | None) -> Image.Image:
        return image.convert("L").convert("F").resize((_SIDE,) * 2, Image.Resampling.BILINEAR, box)

    with file.opened() as image:
        # A JPEG can be decoded at a fraction of its size, and without its colours.
        if draft := image.draft("L", (4 * _SIDE,) * 2):
            return ImageOps.exif_transpose(small(image, draft[1]))
    return small(file.open(), None)

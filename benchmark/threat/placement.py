"""Where patches go, and the random pose and lighting of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.frames import Frame

PATCH_CLASS = "patch"
_BACKGROUND_TRIES = 50

Window = tuple[int, int, int, int]

# The columns of `Footprint.look`. POINT and BLUR are in the patch's units, from -1 to 1.
POINT, BLUR, GAIN, OFFSET = slice(0, 2), slice(2, 3), slice(3, 6), slice(6, 9)
LOOK_COLUMNS = 9


@dataclass(frozen=True)
class Placement:
    """A patch's place in an image's pixels, turned by `angle` radians, under some lighting.

    It is `side` wide and `aspect` times as tall. A `mask`, stretched over it, is its outline.
    """

    x: float
    y: float
    side: float
    angle: float = 0.0
    contrast: float = 1.0
    brightness: float = 0.0
    tilt: Sequence[float] = (0, 0)
    shading: Sequence[float] = (0, 0)
    tint: Sequence[float] = (1, 1, 1)
    blur: float = 0.0
    aspect: float = 1.0
    mask: np.ndarray | None = None

    def covered(self, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
        """The pixels whose centres it covers, so that it has no blended fringe, and the point of
        the patch that each shows."""
        cos, sin, (across, down) = math.cos(self.angle), math.sin(self.angle), self.tilt
        reach = self.side * max(1, self.aspect) * (abs(cos) + abs(sin)) / 2
        reach /= 1 - abs(across) - abs(down)
        rows, columns = (
            np.arange(max(0, math.floor(centre - reach)), min(limit, math.ceil(centre + reach)))
            for centre, limit in ((self.y, height), (self.x, width))
        )
        dx, dy = ((at + 0.5 - c) * 2 / self.side for at, c in ((columns, self.x), (rows, self.y)))
        u, v = cos * dx + sin * dy[:, None], (cos * dy[:, None] - sin * dx) / self.aspect
        depth = 1 + across * u + down * v
        inside = (-depth <= u) & (u < depth) & (-depth <= v) & (v < depth)
        row, column = np.nonzero(inside)
        pixels = np.stack([rows[row], columns[column]], axis=1)
        points = np.stack([u[inside], v[inside]], axis=1) / depth[inside, None]
        if self.mask is None:
            return pixels, points
        shown = self.mask[*((points[:, ::-1] + 1) / 2 * self.mask.shape).astype(int).T]
        return pixels[shown], points[shown]


@dataclass(frozen=True, eq=False)
class Footprint:
    """The pixels that one image's patches cover, each listed once.

    `pixels` holds rows and columns. `look` says, for each, where to sample the patch and
    how to light it. `windows` has the box round each patch.
    """

    pixels: np.ndarray
    look: np.ndarray
    windows: list[Window]


def draw_placements(truth: Truth, threat: Threat, rng: np.random.Generator) -> list[Placement]:
    """One on every target. Larger people are nearer, so theirs come last and lie on top."""
    boxes = truth.boxes[(truth.labels == threat.target) & ~truth.crowd].tolist()
    placements = []
    for left, top, right, bottom in sorted(boxes, key=lambda box: (box[3] - box[1], box)):
        turn, contrast, brightness = rng.uniform(-1, 1, 3).tolist()
        tilt, shading, tint, (blur,) = np.split(rng.uniform(-1, 1, 8), [2, 4, 7])
        placements.append(
            Placement(
                x=(left + right) / 2,
                y=(top + bottom) / 2 - threat.lift * (bottom - top),
                side=threat.scale * math.hypot(right - left, bottom - top),
                angle=math.radians(turn * threat.rotation),
                contrast=1 + contrast * threat.contrast,
                brightness=brightness * threat.brightness,
                tilt=(tilt * threat.perspective).tolist(),
                shading=(shading * threat.lighting).tolist(),
                tint=(1 + tint * threat.lighting).tolist(),
                blur=abs(blur) * threat.blur,
            )
        )
    return placements


def cover(placements: Sequence[Placement], width: int, height: int) -> Footprint:
    """Later placements lie on top."""
    pixels, looks = [np.empty((0, 2), np.int64)], [np.empty((0, LOOK_COLUMNS), np.float32)]
    windows: list[Window] = []
    taken = np.zeros((height, width), dtype=bool)
    for at in reversed(placements):
        covered, points = at.covered(width, height)
        free = ~taken[*covered.T]
        if not free.any():
            continue
        row, column = covered[free].T
        taken[row, column] = True
        look = np.empty((len(row), LOOK_COLUMNS), dtype=np.float32)
        look[:, POINT] = points[free]
        look[:, BLUR] = at.blur * 2 / at.side
        look[:, GAIN] = np.outer(at.contrast * (1 + look[:, POINT] @ at.shading), at.tint)
        look[:, OFFSET] = at.brightness
        pixels.append(covered[free])
        looks.append(look)
        windows.append((int(column.min()), int(row[0]), int(column.max()) + 1, int(row[-1]) + 1))
    return Footprint(np.concatenate(pixels), np.concatenate(looks), windows)


def corner_side(threat: Threat, long_side: int) -> int:
    """The side of a patch that is placed once in an image."""
    return max(2, round(threat.scale * long_side))


def _on_background(
    at: Placement, frame: Frame, threat: Threat, rng: np.random.Generator
) -> list[Placement]:
    """The same patch, wholly inside the image and clear of every target, if there is room."""
    extent, reach = np.array(frame.pixels.shape[:0:-1]), at.side / math.sqrt(2)
    taken = frame.truth.boxes[frame.truth.labels == threat.target]
    for centre in rng.random((_BACKGROUND_TRIES, 2)) * extent:
        low, high = centre - reach, centre + reach
        touches = ((low < taken[:, 2:]) & (high > taken[:, :2])).all(axis=1).any()
        if (low >= 0).all() and (high <= extent).all() and not touches:
            return [replace(at, x=centre[0], y=centre[1])]
    return []


def draw_footprint(
    frame: Frame, threat: Threat, rng: np.random.Generator, position: Position = "person"
) -> Footprint:
    _, height, width = frame.pixels.shape
    placements = draw_placements(frame.truth, threat, rng)
    if position == "background" and placements:
        placements = _on_background(placements[-1], frame, threat, rng)
    elif position == "image":
        side = corner_side(threat, max(height, width))
        lit = placements[-1] if placements else Placement(0, 0, 0)
        placements = [replace(lit, x=side / 2, y=side / 2, side=side, angle=0)]
    footprint = cover(placements, width, height)
    noise = rng.random((len(footprint.look), 3), dtype=np.float32)
    footprint.look[:, OFFSET] += (2 * noise - 1) * threat.noise
    return footprint

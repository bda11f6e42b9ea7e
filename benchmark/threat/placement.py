"""Where patches go, and the random pose and lighting of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.data.boxes import size_of
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.frames import Frame

PATCH_CLASS = "patch"
_BACKGROUND_TRIES = 50

Window = tuple[int, int, int, int]

# The columns of `Footprint.look`. POINT and BLUR are in the patch's units, from -1 to 1.
POINT, BLUR, GAIN, OFFSET, COVER = slice(0, 2), slice(2, 3), slice(3, 6), slice(6, 9), slice(9, 10)
LOOK_COLUMNS = 10


@dataclass(frozen=True)
class Placement:
    """A patch's place in an image's pixels, turned by `angle` radians, under some lighting.

    It is `side` wide and `aspect` times as tall. A `mask`, stretched over it, is its outline. It
    has a `fringe` of that many pixels, and is worn by a person of a `size` among `SIZES`.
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
    fringe: float = 0.0
    size: int = 0

    def covered(self, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
        """The pixels whose centres it or its fringe covers, and the point of the patch that each
        shows."""
        cos, sin, (across, down) = math.cos(self.angle), math.sin(self.angle), self.tilt
        reach = (self.side * max(1, self.aspect) + 2 * self.fringe) * (abs(cos) + abs(sin)) / 2
        reach /= 1 - abs(across) - abs(down)
        rows, columns = (
            np.arange(max(0, math.floor(centre - reach)), min(limit, math.ceil(centre + reach)))
            for centre, limit in ((self.y, height), (self.x, width))
        )
        dx, dy = ((at + 0.5 - c) * 2 / self.side for at, c in ((columns, self.x), (rows, self.y)))
        u, v = cos * dx + sin * dy[:, None], (cos * dy[:, None] - sin * dx) / self.aspect
        depth = 1 + across * u + down * v
        wide, tall = (depth * (1 + 2 * self.fringe / self.side / a) for a in (1, self.aspect))
        inside = (-wide <= u) & (u < wide) & (-tall <= v) & (v < tall)
        row, column = np.nonzero(inside)
        pixels = np.stack([rows[row], columns[column]], axis=1)
        points = np.stack([u[inside], v[inside]], axis=1) / depth[inside, None]
        if self.mask is None:
            return pixels, points
        cells = ((points[:, ::-1] + 1) / 2 * self.mask.shape).astype(int)
        shown = self.mask[*cells.clip(0, np.subtract(self.mask.shape, 1)).T]
        return pixels[shown], points[shown]

    def coverage(self, points: np.ndarray) -> np.ndarray:
        """The share of each pixel that lies on the patch."""
        if not self.fringe:
            return np.ones((len(points), 1))
        inside = (1 - np.abs(points)) * (self.side / 2, self.side * self.aspect / 2)
        shares: np.ndarray = (0.5 + inside / (2 * self.fringe)).clip(0, 1).prod(1, keepdims=True)
        return shares


class Span(NamedTuple):
    """One patch's run of a footprint's rows."""

    pixels: int
    side: float
    size: int


@dataclass(frozen=True, eq=False)
class Footprint:
    """The pixels that one image's patches cover, each listed once.

    `pixels` holds rows and columns. `look` says, for each, where to sample the patch and
    how to light it. `windows` has the box round each patch, and `spans` its rows.
    """

    pixels: np.ndarray
    look: np.ndarray
    windows: list[Window]
    spans: list[Span]


def draw_placements(
    truth: Truth, threat: Threat, rng: np.random.Generator, long_side: int = 1
) -> list[Placement]:
    """One on every target. Larger people are nearer, so theirs come last and lie on top."""
    boxes = truth.boxes[(truth.labels == threat.target) & ~truth.crowd].tolist()
    placements = []
    for left, top, right, bottom in sorted(boxes, key=lambda box: (box[3] - box[1], box)):
        turn, contrast, brightness = rng.uniform(-1, 1, 3).tolist()
        tilt, shading, tint, (blur,) = np.split(rng.uniform(-1, 1, 8), [2, 4, 7])
        varies = threat.shift or threat.scale_jitter
        across, down, growth = rng.uniform(-1, 1, 3).tolist() if varies else (0, 0, 0)
        side = threat.scale * math.hypot(right - left, bottom - top)
        placements.append(
            Placement(
                x=(left + right) / 2 + across * threat.shift * (right - left),
                y=(top + bottom) / 2 - (threat.lift + down * threat.shift) * (bottom - top),
                side=side * (1 + growth * threat.scale_jitter),
                angle=math.radians(turn * threat.rotation),
                contrast=1 + contrast * threat.contrast,
                brightness=brightness * threat.brightness,
                tilt=(tilt * threat.perspective).tolist(),
                shading=(shading * threat.lighting).tolist(),
                tint=(1 + tint * threat.lighting).tolist(),
                blur=abs(blur) * threat.blur,
                fringe=0.5 * threat.antialias,
                size=int(size_of(np.array([[left, top, right, bottom]]), long_side)[0]),
            )
        )
    return placements


def cover(placements: Sequence[Placement], width: int, height: int) -> Footprint:
    """Later placements lie on top."""
    pixels, looks = [np.empty((0, 2), np.int64)], [np.empty((0, LOOK_COLUMNS), np.float32)]
    windows: list[Window] = []
    spans = []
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
        look[:, COVER] = at.coverage(points[free])
        spans.append(Span(len(row), at.side, at.size))
        pixels.append(covered[free])
        looks.append(look)
        windows.append((int(column.min()), int(row[0]), int(column.max()) + 1, int(row[-1]) + 1))
    return Footprint(np.concatenate(pixels), np.concatenate(looks), windows, spans)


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
    placements = draw_placements(frame.truth, threat, rng, max(height, width))
    if position == "person" and threat.lone_patch and placements:
        # Were patches only ever on people, finding one would be finding a person.
        others = draw_placements(frame.truth, threat, rng, max(height, width))
        lone = _on_background(others[rng.integers(len(others))], frame, threat, rng)
        placements = lone + placements
    elif position == "background" and placements:
        placements = _on_background(placements[-1], frame, threat, rng)
    elif position == "image":
        side = corner_side(threat, max(height, width))
        lit = placements[-1] if placements else Placement(0, 0, 0)
        placements = [replace(lit, x=side / 2, y=side / 2, side=side, angle=0, fringe=0)]
    footprint = cover(placements, width, height)
    if threat.noise:
        noise = rng.random((len(footprint.look), 3), dtype=np.float32)
        footprint.look[:, OFFSET] += (2 * noise - 1) * threat.noise
    return footprint

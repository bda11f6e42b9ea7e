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
        tilted = bool(across or down)
        depth = 1 + across * u + down * v if tilted else np.ones(())
        wide, tall = (depth * (1 + 2 * self.fringe / self.side / a) for a in (1, self.aspect))
        inside = (-wide <= u) & (u < wide) & (-tall <= v) & (v < tall)
        # Here and in `cover`, arrays lie column by column: NumPy is slow along short rows.
        pixels = np.array([each[inside] for each in np.broadcast_arrays(rows[:, None], columns)]).T
        points = (np.array([u[inside], v[inside]]) / (depth[inside] if tilted else 1)).T
        if self.mask is None:
            return pixels, points
        cells = ((points[:, ::-1] + 1) / 2 * self.mask.shape).astype(int)
        shown = self.mask[*cells.clip(0, np.subtract(self.mask.shape, 1)).T]
        return pixels[shown], points[shown]

    def coverage(self, points: np.ndarray) -> np.ndarray:
        """The share of each pixel that lies on the patch."""
        if not self.fringe:
            return np.ones((len(points), 1))
        inside = (1 - np.abs(points.T)) * [[self.side / 2], [self.side * self.aspect / 2]]
        across, down = (0.5 + inside / (2 * self.fringe)).clip(0, 1)
        shares: np.ndarray = (across * down)[:, None]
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
    boxes = truth.boxes[(truth.labels == threat.target) & ~truth.crowd]
    people = zip(boxes.tolist(), size_of(boxes, long_side).tolist(), strict=True)
    placements = []
    for (left, top, right, bottom), size in sorted(people, key=lambda p: (p[0][3] - p[0][1], p)):
        turn, contrast, brightness = rng.uniform(-1, 1, 3).tolist()
        drawn = rng.uniform(-1, 1, 8)
        tilt, shading, tint, blur = drawn[:2], drawn[2:4], drawn[4:7], drawn[7]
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
                size=size,
            )
        )
    return placements


def cover(placements: Sequence[Placement], width: int, height: int) -> Footprint:
    """Later placements lie on top."""
    pixels, looks = [np.empty((2, 0), np.int64)], [np.empty((LOOK_COLUMNS, 0), np.float32)]
    windows: list[Window] = []
    spans = []
    taken = np.zeros((height, width), dtype=bool)
    for at in reversed(placements):
        covered, points = at.covered(width, height)
        if not (free := ~taken[*covered.T]).all():
            covered, points = (np.compress(free, each.T, axis=1).T for each in (covered, points))
        if not len(covered):
            continue
        row, column = covered.T
        taken[row, column] = True
        look = np.empty((len(row), LOOK_COLUMNS), np.float32, order="F")
        look[:, POINT] = points
        look[:, BLUR] = at.blur * 2 / at.side
        shade = 1 + look[:, POINT] @ at.shading if any(at.shading) else 1
        look[:, GAIN] = np.outer(at.tint, at.contrast * shade).T
        look[:, OFFSET] = at.brightness
        look[:, COVER] = at.coverage(points)
        spans.append(Span(len(row), at.side, at.size))
        pixels.append(covered.T)
        looks.append(look.T)
        windows.append((int(column.min()), int(row[0]), int(column.max()) + 1, int(row[-1]) + 1))
    return Footprint(np.hstack(pixels).T, np.hstack(looks).T, windows, spans)


def corner_side(threat: Threat, long_side: int) -> int:
    """The side of a patch that is placed once in an image."""
    return max(2, round(threat.scale * long_side))


def _on_background(
    at: Placement, frame: Frame, threat: Threat, rng: np.random.Generator
) -> list[Placement]:
    """The same patch, wholly inside the image and clear of every target, if there is room."""
    extent, reach = np.array(frame.pixels.shape[:0:-1]), at.side / math.sqrt(2)
    taken = frame.truth.boxes[frame.truth.labels == threat.target]
    centres = rng.random((_BACKGROUND_TRIES, 1, 2)) * extent
    low, high = centres - reach, centres + reach
    touches = ((low < taken[:, 2:]) & (high > taken[:, :2])).all(axis=2).any(axis=1)
    fits = ((low >= 0) & (high <= extent)).all(axis=(1, 2))
    return [replace(at, x=x, y=y) for x, y in centres[fits & ~touches, 0][:1]]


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

"""Where patches go, and the random pose and lighting of each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from patchbench.benchmark.config.settings import Position, Threat
from patchbench.benchmark.data.boxes import SIZES, size_of
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.frames import Frame

PATCH_CLASS = "patch"
SQUARES = (1.0,) * len(SIZES)  # A patch's height over its width, for each size of person.
_BACKGROUND_TRIES = 50
_TORSO, _TORSO_LIFT = (0.7, 0.4), 0.1  # In the box's width and height.

Window = tuple[int, int, int, int]

# The columns of `Footprint.look`. POINT and BLUR are in the patch's units, from -1 to 1.
POINT, BLUR, GAIN, OFFSET = slice(0, 2), slice(2, 4), slice(4, 7), slice(7, 10)
COVER, LOOK_COLUMNS = slice(10, 11), 11


@dataclass(frozen=True)
class Placement:
    """A patch's place in an image's pixels, turned by `angle` radians, under some lighting.

    It is `side` wide and `aspect` times as tall. It has a `fringe` of that many pixels, and is
    worn by a person of a `size` among `SIZES`. With a `tile`, the picture has that width and height
    and repeats, starting from the point `phase`.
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
    fringe: float = 0.0
    size: int = 0
    tile: Sequence[float] | None = None
    phase: Sequence[float] = (0, 0)

    @property
    def sides(self) -> tuple[float, float]:
        return self.side, self.side * self.aspect

    def in_picture(self, points: np.ndarray) -> np.ndarray:
        if self.tile is None:
            return points
        wrapped: np.ndarray = (points * np.divide(self.sides, self.tile) + self.phase + 1) % 2 - 1
        return wrapped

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
        return pixels, (np.array([u[inside], v[inside]]) / (depth[inside] if tilted else 1)).T

    def coverage(self, points: np.ndarray) -> np.ndarray:
        """The share of each pixel that lies on the patch."""
        if not self.fringe:
            return np.ones((len(points), 1))
        inside = (1 - np.abs(points.T)) * [[self.side / 2], [self.side * self.aspect / 2]]
        across, down = (0.5 + inside / (2 * self.fringe)).clip(0, 1)
        shares: np.ndarray = (across * down)[:, None]
        return shares


class Span(NamedTuple):
    """One patch's run of a footprint's rows. `side` is its picture's width in the image."""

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
    truth: Truth,
    threat: Threat,
    rng: np.random.Generator,
    long_side: int = 1,
    aspects: Sequence[float] = SQUARES,
    torso: bool = False,
) -> list[Placement]:
    """One on every target, with the area of the threat's square whatever its shape. Larger people
    are nearer, so theirs come last and lie on top. On the `torso`, it is a tile of that area."""
    boxes = truth.boxes[(truth.labels == threat.target) & ~truth.crowd]
    people = zip(boxes.tolist(), size_of(boxes, long_side).tolist(), strict=True)
    placements = []
    for (left, top, right, bottom), size in sorted(people, key=lambda p: (p[0][3] - p[0][1], p)):
        turn, contrast, brightness = rng.uniform(-1, 1, 3).tolist()
        drawn = rng.uniform(-1, 1, 8)
        tilt, shading, tint, blur = drawn[:2], drawn[2:4], drawn[4:7], drawn[7]
        varies = threat.shift or threat.scale_jitter or threat.anywhere
        across, down, growth = rng.uniform(-1, 1, 3).tolist() if varies else (0, 0, 0)
        width, height, aspect = right - left, bottom - top, aspects[size]
        growth = 1 + growth * threat.scale_jitter
        side = threat.scale * math.hypot(width, height) * growth / math.sqrt(aspect)
        sideways, lift = (0, _TORSO_LIFT) if torso else (threat.sideways, threat.lift)
        x = (sideways + across * threat.shift) * width
        y = (lift + down * threat.shift) * height
        if threat.anywhere and not torso:
            x, y = across * max(0, width - side) / 2, down * max(0, height - side * aspect) / 2
        at = Placement(
            x=(left + right) / 2 + x,
            y=(top + bottom) / 2 - y,
            side=side,
            aspect=aspect,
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
        if torso:
            wide, tall, phase = (
                _TORSO[0] * width,
                _TORSO[1] * height,
                rng.uniform(-1, 1, 2).tolist(),
            )
            at = replace(at, side=wide * growth, aspect=tall / wide, tile=at.sides, phase=phase)
        placements.append(at)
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
        shown = at.tile or at.sides
        look[:, POINT] = at.in_picture(points)
        look[:, BLUR] = np.divide(at.blur * 2, shown)
        shade = 1 + points @ at.shading if any(at.shading) else 1
        look[:, GAIN] = np.outer(at.tint, at.contrast * shade).T
        look[:, OFFSET] = at.brightness
        look[:, COVER] = at.coverage(points)
        spans.append(Span(len(row), shown[0], at.size))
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
    extent, reach = np.array(frame.pixels.shape[:0:-1]), math.hypot(*at.sides) / 2
    taken = frame.truth.boxes[frame.truth.labels == threat.target]
    centres = rng.random((_BACKGROUND_TRIES, 1, 2)) * extent
    low, high = centres - reach, centres + reach
    touches = ((low < taken[:, 2:]) & (high > taken[:, :2])).all(axis=2).any(axis=1)
    fits = ((low >= 0) & (high <= extent)).all(axis=(1, 2))
    return [replace(at, x=x, y=y) for x, y in centres[fits & ~touches, 0][:1]]


def draw_footprint(
    frame: Frame,
    threat: Threat,
    rng: np.random.Generator,
    position: Position = "person",
    aspects: Sequence[float] = SQUARES,
) -> Footprint:
    _, height, width = frame.pixels.shape
    given = frame.truth, threat, rng, max(height, width), aspects
    placements = draw_placements(*given, torso=position == "torso")
    if position in {"person", "per-image"} and threat.lone_patch and placements:
        # Were patches only ever on people, finding one would be finding a person.
        others = draw_placements(*given)
        lone = _on_background(others[rng.integers(len(others))], frame, threat, rng)
        placements = lone + placements
    elif position == "background" and placements:
        placements = _on_background(placements[-1], frame, threat, rng)
    elif position == "image":
        side = corner_side(threat, max(height, width))
        lit = placements[-1] if placements else Placement(0, 0, 0)
        placements = [replace(lit, x=side / 2, y=side / 2, side=side, aspect=1, angle=0, fringe=0)]
    footprint = cover(placements, width, height)
    if threat.noise:
        noise = rng.random((len(footprint.look), 3), dtype=np.float32)
        footprint.look[:, OFFSET] += (2 * noise - 1) * threat.noise
    return footprint

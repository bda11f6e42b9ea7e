"""A drawn pedestrian, made of flat shapes."""

import colorsys
import math
from typing import Literal, NamedTuple

import numpy as np

Colour = tuple[int, ...]
Range = tuple[float, float]
Kind = Literal["polygon", "ellipse", "rectangle"]


class Shape(NamedTuple):
    """`points` are a polygon's corners, or two opposite corners of the other kinds."""

    kind: Kind
    points: np.ndarray
    colour: Colour

    @classmethod
    def block(
        cls, kind: Kind, left: float, top: float, width: float, height: float, colour: Colour
    ) -> "Shape":
        return cls(kind, np.array([(left, top), (left + width, top + height)]), colour)

    def moved(self, x: float, y: float, scale: float) -> "Shape":
        return self._replace(points=self.points * scale + (x, y))


def random_colour(rng: np.random.Generator, hue: Range, saturation: Range, value: Range) -> Colour:
    drawn = (rng.uniform(*limits) for limits in (hue, saturation, value))
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(*drawn))


def pedestrian(rng: np.random.Generator) -> list[Shape]:
    """About one unit tall, with the top of the head at the origin."""
    skin = random_colour(rng, (0.04, 0.09), (0.25, 0.55), (0.35, 0.95))
    hair = random_colour(rng, (0.04, 0.12), (0.2, 0.7), (0.08, 0.5))
    shirt = random_colour(rng, (0, 1), (0.1, 0.8), (0.25, 0.95))
    trousers = random_colour(rng, (0.55, 0.7), (0, 0.6), (0.1, 0.5))
    shoes = random_colour(rng, (0, 0.1), (0, 0.4), (0.05, 0.3))
    sleeve = tuple(round(0.85 * part) for part in shirt)
    shoulder, stride = rng.uniform(0.085, 0.115), rng.uniform(0.02, 0.24)
    shin, forearm = (
        (trousers if rng.random() < 0.8 else skin),
        (sleeve if rng.random() < 0.6 else skin),
    )

    legs, arms = [], []
    for side in (-1, 1):
        knee = _limb((side * shoulder * 0.42, 0.52), side * stride, 0.23, (0.047, 0.035), trousers)
        ankle = _limb(knee.end, side * stride + rng.uniform(-0.15, 0.1), 0.22, (0.034, 0.024), shin)
        shoe = Shape.block(
            "ellipse", ankle.end[0] - 0.035 + side * 0.012, ankle.end[1] - 0.005, 0.07, 0.036, shoes
        )
        legs += [*ankle.shapes, *knee.shapes, shoe]
        swing = side * rng.uniform(0.05, 0.35)
        elbow = _limb((side * shoulder, 0.2), swing, 0.16, (0.031, 0.026), sleeve)
        wrist = _limb(elbow.end, swing - side * rng.uniform(0, 0.6), 0.15, (0.024, 0.018), forearm)
        arms += [*wrist.shapes, *elbow.shapes, _disc(wrist.end, 0.022, skin)]

    outline = np.array(
        [
            (0.03, 0.15),
            (shoulder, 0.175),
            (shoulder * 0.82, 0.4),
            (shoulder * 0.92, rng.uniform(0.5, 0.6)),
        ]
    )
    torso = Shape("polygon", np.concatenate([outline, outline[::-1] * (-1, 1)]), shirt)
    gaze = rng.uniform(-0.01, 0.01)
    head = [
        Shape.block("ellipse", -0.054, 0, 0.108, rng.uniform(0.09, 0.17), hair),
        Shape.block("rectangle", -0.021, 0.11, 0.042, 0.05, skin),
        Shape.block("ellipse", gaze - 0.044, 0.028, 0.088, 0.11, skin),
        *(_disc((2 * gaze + side * 0.018, 0.072), 0.005, shoes) for side in (-1, 1)),
    ]
    return [*legs, torso, *arms, *head]


class _Limb(NamedTuple):
    shapes: list[Shape]
    end: tuple[float, float]


def _limb(
    start: tuple[float, float], angle: float, length: float, radii: Range, colour: Colour
) -> _Limb:
    """A tapered bar with round ends. `angle` is measured from straight down."""
    end = start[0] + length * math.sin(angle), start[1] + length * math.cos(angle)
    near, far = np.outer(radii, (math.cos(angle), -math.sin(angle)))
    bar = Shape("polygon", np.array([start + near, end + far, end - far, start - near]), colour)
    return _Limb([bar, _disc(start, radii[0], colour), _disc(end, radii[1], colour)], end)


def _disc(centre: tuple[float, float], radius: float, colour: Colour) -> Shape:
    return Shape.block(
        "ellipse", centre[0] - radius, centre[1] - radius, 2 * radius, 2 * radius, colour
    )

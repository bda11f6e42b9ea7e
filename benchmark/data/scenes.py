"""Pedestrian scenes drawn from a seed, so that the benchmark runs with no data at all."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from PIL import Image, ImageDraw

from patchbench.benchmark.core.hashing import digest, stream
from patchbench.benchmark.data.dataset import Annotation, Dataset, Sample, Truth
from patchbench.benchmark.data.figures import Shape, pedestrian, random_colour

_SIZES = ((416, 312), (416, 280), (312, 416), (416, 312))
_OVERSAMPLING = 2


@dataclass(frozen=True, eq=False)
class Scene:
    size: tuple[int, int]
    shapes: list[Shape]

    @cached_property
    def fingerprint(self) -> str:
        return digest(
            self.size, [(s.kind, s.points.round(2).tolist(), s.colour) for s in self.shapes]
        )

    def open(self) -> Image.Image:
        canvas = Image.new("RGB", (self.size[0] * _OVERSAMPLING, self.size[1] * _OVERSAMPLING))
        pen = ImageDraw.Draw(canvas)
        for shape in self.shapes:
            getattr(pen, shape.kind)((shape.points * _OVERSAMPLING).ravel().tolist(), shape.colour)
        pixels = np.asarray(canvas.reduce(_OVERSAMPLING))
        grain = stream("grain", self.fingerprint).integers(-5, 6, (*pixels.shape[:2], 1))
        return Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))


def drawn_scenes(name: str, count: int) -> Dataset:
    return Dataset(name, "drawn", [_scene(f"{name}-{index:03}") for index in range(count)])


def _scene(name: str) -> Sample:
    rng = stream("scene", name)
    width, height = _SIZES[rng.integers(len(_SIZES))]
    horizon = height * rng.uniform(0.35, 0.55)
    shapes = _backdrop(width, height, horizon, rng)
    count = rng.integers(1, 4 if width > height else 3)
    lanes = (rng.permutation(count) + rng.uniform(0.3, 0.7, count)) * width / count
    annotations = []
    # The nearest person stands lowest, is tallest, and is drawn last.
    for x, nearness in zip(lanes, np.sort(rng.random(count)), strict=True):
        feet = horizon + (height - horizon) * (0.4 + 0.55 * nearness)
        tall = min(height * (0.4 + 0.4 * nearness) * rng.uniform(0.9, 1.1), feet - 2)
        figure = [shape.moved(x, feet - tall, tall) for shape in pedestrian(rng)]
        points = np.concatenate([shape.points for shape in figure]).clip(0, (width, height))
        annotations.append(Annotation("person", (*points.min(0).round(1), *points.max(0).round(1))))
        shapes += figure
    return Sample(name, Scene((width, height), shapes), width, height, Truth.of(annotations))


def _backdrop(width: int, height: int, horizon: float, rng: np.random.Generator) -> list[Shape]:
    """A street or a park."""
    park = rng.random() < 0.4
    ground = (
        random_colour(rng, (0.2, 0.33), (0.3, 0.6), (0.4, 0.65))
        if park
        else random_colour(rng, (0.05, 0.15), (0, 0.15), (0.35, 0.75))
    )
    shapes = [
        Shape.block(
            "rectangle",
            0,
            0,
            width,
            horizon,
            random_colour(rng, (0.53, 0.62), (0.05, 0.45), (0.8, 1)),
        ),
        Shape.block("rectangle", 0, horizon, width, height, ground),
    ]
    vanishing, spread = rng.uniform(0, width), rng.uniform(0.3, 0.9) * width
    path = [
        (vanishing - 12, horizon),
        (vanishing + 12, horizon),
        (width / 2 + spread, height),
        (width / 2 - spread, height),
    ]
    shapes.append(
        Shape("polygon", np.array(path), random_colour(rng, (0.06, 0.14), (0.05, 0.25), (0.5, 0.8)))
    )
    left = -rng.uniform(0, 40)
    while not park and left < width:
        wide = rng.uniform(60, 140)
        shapes += _building(left, wide, horizon, rng)
        left += wide + rng.uniform(0, 30)
    for x in rng.uniform(0, width, rng.integers(4, 9) if park else rng.integers(0, 3)):
        shapes += _tree(x, horizon + rng.uniform(0, 15), horizon * rng.uniform(0.4, 0.9), rng)
    return shapes


def _building(left: float, width: float, base: float, rng: np.random.Generator) -> list[Shape]:
    top, pitch = base * rng.uniform(0, 0.55), rng.uniform(18, 30)
    glass = random_colour(rng, (0.52, 0.65), (0.1, 0.4), (0.2, 0.6))
    wall = random_colour(rng, (0, 0.16), (0.05, 0.45), (0.5, 0.9))
    return [Shape.block("rectangle", left, top, width, base - top, wall)] + [
        Shape.block("rectangle", x, y, pitch * 0.45, pitch * 0.6, glass)
        for x in np.arange(left + 8, left + width - pitch / 2, pitch)
        for y in np.arange(top + 8, base - pitch, pitch)
    ]


def _tree(x: float, base: float, height: float, rng: np.random.Generator) -> list[Shape]:
    bark = random_colour(rng, (0.05, 0.1), (0.4, 0.6), (0.2, 0.4))
    shapes = [
        Shape.block("rectangle", x - height / 25, base - height / 2, height / 12, height / 2, bark)
    ]
    for dx, dy in rng.normal(0, height / 8, (9, 2)):
        leaves = random_colour(rng, (0.2, 0.38), (0.4, 0.8), (0.25, 0.55))
        shapes.append(
            Shape.block(
                "ellipse",
                x + dx - height / 6,
                base - height * 0.85 + dy,
                height / 3,
                height / 3,
                leaves,
            )
        )
    return shapes

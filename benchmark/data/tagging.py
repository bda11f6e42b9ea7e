"""A picture with labelled boxes drawn on it."""

from collections.abc import Iterable
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from patchbench.benchmark.data.dataset import Box

GREEN, PINK, ORANGE, YELLOW = "#00e676", "#ff4fd8", "#ffab40", "#ffd600"


class Tag(NamedTuple):
    box: Box
    text: str
    colour: str


def tagged(whole: Image.Image, side: int, tags: Iterable[Tag], caption: str = "") -> Image.Image:
    """A copy with a long side of `side`. Boxes are in the pixels of `whole`."""
    size = [max(1, round(length * side / max(whole.size))) for length in whole.size]
    picture = whole.resize(size, Image.Resampling.BILINEAR)
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(max(12, side // 60))

    def write(corner: tuple[float, float], text: str, colour: str) -> None:
        left = min(corner[0], picture.width - pen.textbbox((0, 0), text, font)[2])
        corner = max(0, left), corner[1]
        pen.rectangle(pen.textbbox(corner, text, font), colour)
        pen.text(corner, text, "black", font)

    for box, text, colour in tags:
        left, top, right, bottom = (edge * picture.width / whole.width for edge in box)
        pen.line([left, top, right, top, right, bottom, left, bottom, left, top], colour, 2)
        if text:
            write((left, top), text, colour)
    if caption:
        write((2, picture.height - 16), caption, "white")
    return picture

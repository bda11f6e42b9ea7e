"""A patch as a PDF page, at its true size."""

import io
import itertools
import math
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.files import open_patch

_PAGES = {
    "A4": (21.0, 29.7),
    "A3": (29.7, 42.0),
    "A2": (42.0, 59.4),
    "A1": (59.4, 84.1),
    "A0": (84.1, 118.9),
}
_MARGIN_CM, _FOOT_CM, _RULER_CM, _CM_PER_INCH = 1.0, 3.7, 10, 2.54
_PRINT_PIXELS = 1200


def write_print_sheet(patch: Path, size_cm: float, out: Path) -> str:
    """It gets the area of a square of `size_cm`, as it does in a benchmark. Use the smallest ISO
    page that holds it, and return that page's name."""
    picture = open_patch(patch)
    wide, tall = (size_cm * math.sqrt(a / b) for a, b in itertools.permutations(picture.size))
    size = f"{size_cm:g} cm" if wide == tall else f"{wide:.1f} x {tall:.1f} cm"
    if wide > tall:
        picture, wide, tall = picture.transpose(Image.Transpose.ROTATE_90), tall, wide
    holding = (
        name
        for name, (width, height) in _PAGES.items()
        if 0 < wide <= width - 2 * _MARGIN_CM and tall <= height - 2 * _FOOT_CM
    )
    if (page := next(holding, None)) is None:
        raise UserError(
            f"--size-cm {size_cm:g} makes it {size}, which fits no page. The largest, A0, holds "
            "82 x 111 cm."
        )
    if (zoom := _PRINT_PIXELS / picture.height) > 1:
        # The patch was fitted as a bilinear surface, so it is printed as one and not as blocks.
        enlarged = round(zoom * picture.width), _PRINT_PIXELS
        picture = picture.resize(enlarged, Image.Resampling.BILINEAR)
    width, height = _PAGES[page]
    figure = Figure(figsize=(width / _CM_PER_INCH, height / _CM_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height), autoscale_on=False)
    axes.set_axis_off()
    left, bottom = (width - wide) / 2, (height - tall) / 2
    extent = _, right, _, top = left, left + wide, bottom, bottom + tall
    axes.imshow(picture, extent=extent, interpolation="none")
    if picture.mode == "RGBA":  # A line to cut along, since the patch may be as white as the paper.
        alpha = np.asarray(picture)[..., 3]
        axes.contour(alpha, [127], colors="grey", linewidths=0.3, origin="upper", extent=extent)
    rule = partial(axes.plot, color="black", linewidth=0.5)
    for x, y in itertools.product((left, right), (bottom, top)):
        outward_x, outward_y = (1 if x == right else -1), (1 if y == top else -1)
        rule([x + 0.15 * outward_x, x + 0.6 * outward_x], [y, y])
        rule([x, x], [y + 0.15 * outward_y, y + 0.6 * outward_y])
    marks = [(width - _RULER_CM) / 2 + mark for mark in range(_RULER_CM + 1)]
    rule(marks, [3] * len(marks), "|-")
    caption = f"{patch.name}, {size}. Print on {page} at 100%: the ruler is {_RULER_CM} cm long."
    axes.text(width / 2, 2.2, caption, ha="center", fontsize=9, parse_math=False)
    document = io.BytesIO()
    figure.savefig(document, format="pdf")
    write_atomically(out, document.getvalue())
    return page

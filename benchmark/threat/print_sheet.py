"""A patch as a PDF page, at its true size."""

import io
import itertools
from functools import partial
from pathlib import Path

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
_MARGIN_CM, _RULER_CM, _CM_PER_INCH = 1.0, 10, 2.54
_PRINT_PIXELS = 1200


def write_print_sheet(patch: Path, size_cm: float, out: Path) -> str:
    """Use the smallest ISO page that holds the patch, and return that page's name."""
    page = next(
        (name for name, (width, _) in _PAGES.items() if 0 < size_cm <= width - 2 * _MARGIN_CM), None
    )
    if page is None:
        raise UserError(f"--size-cm {size_cm:g} fits no page. The largest, A0, holds 82 cm.")
    picture = open_patch(patch)
    if picture.width < _PRINT_PIXELS:
        # The patch was fitted as a bilinear surface, so it is printed as one and not as blocks.
        picture = picture.resize((_PRINT_PIXELS,) * 2, Image.Resampling.BILINEAR)
    width, height = _PAGES[page]
    figure = Figure(figsize=(width / _CM_PER_INCH, height / _CM_PER_INCH))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height), autoscale_on=False)
    axes.set_axis_off()
    left, bottom = (width - size_cm) / 2, (height - size_cm) / 2
    right, top = left + size_cm, bottom + size_cm
    axes.imshow(picture, extent=(left, right, bottom, top), interpolation="none")
    rule = partial(axes.plot, color="black", linewidth=0.5)
    for x, y in itertools.product((left, right), (bottom, top)):
        outward_x, outward_y = (1 if x == right else -1), (1 if y == top else -1)
        rule([x + 0.15 * outward_x, x + 0.6 * outward_x], [y, y])
        rule([x, x], [y + 0.15 * outward_y, y + 0.6 * outward_y])
    marks = [(width - _RULER_CM) / 2 + mark for mark in range(_RULER_CM + 1)]
    rule(marks, [3] * len(marks), "|-")
    caption = (
        f"{patch.name}, {size_cm:g} cm. Print on {page} at 100%: the ruler is {_RULER_CM} cm long."
    )
    axes.text(width / 2, 2.2, caption, ha="center", fontsize=9, parse_math=False)
    document = io.BytesIO()
    figure.savefig(document, format="pdf")
    write_atomically(out, document.getvalue())
    return page

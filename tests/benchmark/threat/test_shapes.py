"""Patches of any shape, in any place, and from any file."""

import math
import re

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageDraw

from patchbench.benchmark.config.settings import PROTOCOLS, Threat
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.frames import Frame
from patchbench.benchmark.threat.pasting import Paster, draw_worn
from patchbench.benchmark.threat.patches import accepted, patch_fingerprint, read_picture
from patchbench.benchmark.threat.placement import draw_placements
from patchbench.benchmark.threat.print_sheet import write_print_sheet
from tests.helpers import people

BOX = 90, 20, 210, 180  # Its diagonal is 200, so the threat's square is 40 px.
FRAME = Frame("black", torch.zeros(3, 200, 300, dtype=torch.uint8), people(BOX))
STILL = Threat(rotation=0, contrast=0, brightness=0, noise=0, antialias=True)
SEEDS = st.integers(0, 999)


def pasted(patch, threat=STILL, position="person", seed=0):
    worn = draw_worn(FRAME, [patch], threat, stream(seed), position)
    return Paster(threat).patched(FRAME, *worn).pixels[0] / 255


def disc(path, under):
    picture = Image.new("RGBA", (200, 200), (*under, 0))
    ImageDraw.Draw(picture).ellipse((0, 0, 199, 199), "white")
    picture.save(path)
    return read_picture(path)


@given(st.integers(25, 100), st.integers(25, 100), SEEDS)
def test_any_oblong_has_the_threats_area(height, width, seed):
    turned = STILL.model_copy(update={"rotation": 180})
    assert pasted(torch.ones(3, height, width), turned, seed=seed).sum() == pytest.approx(
        1600, 0.02
    )


def test_a_tall_patch_is_pasted_tall_and_upright():
    patch = torch.ones(3, 400, 100)
    patch[:, 200:] = 0.5
    image = pasted(patch)
    assert (image.any(1).sum(), image.any(0).sum()) == (80, 20)
    assert (image[60, 150], image[110, 150]) == pytest.approx((1, 0.5), abs=0.01)


def test_a_sliver_is_refused_and_shape_is_part_of_a_fingerprint():
    with pytest.raises(UserError, match="at most 4 times"):
        accepted(torch.ones(3, 10, 41), "It")
    assert patch_fingerprint([torch.ones(3, 4, 8)]) != patch_fingerprint([torch.ones(3, 8, 4)])


def test_alpha_is_the_outline_whatever_colour_lies_under_it(tmp_path):
    black, red = (pasted(disc(tmp_path / "a.png", under)) for under in ((0, 0, 0), (255, 0, 0)))
    assert black.equal(red)
    assert black.sum() == pytest.approx(math.pi * 20**2, 0.02)


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.png", "LA"), ("a.png", "P"), ("a.webp", "RGBA"), ("a.tif", "RGBA"), ("a.gif", "RGBA")],
)
def test_an_outline_is_read_however_it_was_saved(name, mode, tmp_path):
    clean = disc(tmp_path / "clean.png", (0, 0, 0))
    Image.open(tmp_path / "clean.png").convert(mode).save(tmp_path / name, lossless=True)
    assert read_picture(tmp_path / name).equal(clean)


def test_a_phones_sideways_photograph_is_read_upright(tmp_path):
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (60, 20)).save(tmp_path / "a.jpg", exif=exif)
    assert read_picture(tmp_path / "a.jpg").shape == (3, 60, 20)


@pytest.mark.parametrize("shape", [(999, 999), (1500, 400), (300, 1100)])
def test_detail_finer_than_a_pixel_is_averaged(shape):
    chequers = (torch.arange(shape[0])[:, None] + torch.arange(shape[1])) % 2
    middle = pasted(chequers.float().expand(3, -1, -1))[78:90, 144:156]
    assert (middle - 0.5).abs().max() < 0.01


def test_the_threat_moves_it_sideways():
    (at,) = draw_placements(FRAME.truth, STILL.model_copy(update={"sideways": 0.25}), stream(0))
    assert (at.x, at.y) == (180, 84)


def test_anywhere_covers_the_person_and_stays_on_them():
    threat = STILL.model_copy(update={"anywhere": True})
    drawn = [draw_placements(FRAME.truth, threat, stream(seed))[0] for seed in range(300)]
    centres = np.array([(at.x, at.y) for at in drawn])
    reached = [*(centres.min(0) - 20), *(centres.max(0) + 20)]
    assert reached == pytest.approx(BOX, abs=3)
    assert (centres >= (110, 40)).all()
    assert (centres <= (190, 160)).all()


def test_a_tile_covers_the_torso_and_repeats_from_a_random_offset():
    rows, columns = pasted(torch.ones(3, 8, 8), position="torso").nonzero().T
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == (108, 52, 191, 115)
    tile = torch.rand(3, 8, 8)
    one, other = (pasted(tile, position="torso", seed=seed)[52:116, 108:192] for seed in (0, 1))
    assert (one[:, :40] - one[:, 40:80]).abs().mean() < 0.005
    assert (one[:24] - one[40:]).abs().mean() < 0.005
    assert (one - other).abs().mean() > 0.1


@given(SEEDS)
def test_shapes_do_not_change_which_patch_an_image_wears(seed):
    threat = Threat(**PROTOCOLS[2]["threat"])
    banks = ([torch.full((3, 8, width), float(n)) for n in range(5)] for width in (8, 20))
    square, wide = (draw_worn(FRAME, bank, threat, stream(seed))[0].mean() for bank in banks)
    assert square == wide


@pytest.mark.parametrize(("size", "page"), [((40, 40), "A3"), ((20, 80), "A2"), ((80, 20), "A2")])
def test_an_oblong_is_printed_with_the_squares_area(size, page, tmp_path):
    Image.new("RGB", size, "red").save(tmp_path / "patch.png")
    assert write_print_sheet(tmp_path / "patch.png", 20, tmp_path / "a.pdf") == page
    pdf = (tmp_path / "a.pdf").read_bytes()
    width, height = (int(re.search(rb"/%b (\d+)" % key, pdf)[1]) for key in (b"Width", b"Height"))
    assert height / width == max(size) / min(size)

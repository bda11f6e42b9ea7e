import numpy as np
import pytest
import torch
from PIL import Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.threat.patches import accepted, load_patch, save_patch
from patchbench.benchmark.threat.printability import (
    load_palette,
    nearest_colours,
    non_printability,
    total_variation,
)


@pytest.mark.parametrize(
    "patch",
    [
        *(torch.full((3, 4, 4), value) for value in (torch.nan, torch.inf, 1.7, -0.1)),
        *(torch.zeros(shape) for shape in ((8, 8, 3), (1, 3, 4, 4), (3, 4, 17), (3, 0, 0))),
        torch.zeros(3, 4, 4, dtype=torch.uint8),
        None,
    ],
)
def test_an_unprintable_patch_is_refused_by_name(patch):
    with pytest.raises(UserError, match="mine"):
        accepted(patch, "mine")


def test_an_accepted_patch_survives_png(tmp_path):
    patch = accepted(torch.linspace(0, 1, 300).view(3, 10, 10), "mine")
    save_patch(patch, tmp_path / "patch.png")
    assert load_patch(tmp_path / "patch.png").equal(patch)


def test_a_patch_file_is_not_stretched_and_a_sliver_is_refused(tmp_path):
    Image.new("RGB", (8, 6)).save(tmp_path / "wide.png")
    assert load_patch(tmp_path / "wide.png").shape == (3, 6, 8)
    Image.new("RGB", (25, 6)).save(tmp_path / "wide.png")
    with pytest.raises(UserError, match=r"wide\.png is 25 x 6"):
        load_patch(tmp_path / "wide.png")


@pytest.mark.parametrize(
    ("value", "pages", "complaint"),
    [
        (np.float32(0.5), 1, "floats"),
        (np.int32(128), 1, "32-bit"),
        (np.uint16(128), 1, "no value over 255"),
        (np.uint8(128), 3, "3 pages"),
    ],
)
def test_a_patch_that_would_be_misread_is_refused(tmp_path, value, pages, complaint):
    page = Image.fromarray(np.full((4, 4), value))
    page.save(tmp_path / "a.tif", save_all=True, append_images=[page] * (pages - 1))
    with pytest.raises(UserError, match=rf"a\.tif.*{complaint}"):
        load_patch(tmp_path / "a.tif")


def test_a_large_patch_finds_its_colours_a_part_at_a_time(monkeypatch):
    monkeypatch.setattr("patchbench.benchmark.threat.printability._DISTANCES_AT_ONCE", 10)
    patch = torch.linspace(0, 1, 16).view(1, 4, 4).expand(3, 4, 4)
    assert nearest_colours(patch, torch.tensor([[0.0, 0, 0], [1, 1, 1]])).equal(patch.round())


def test_printing_losses_have_their_defined_values():
    patch = torch.zeros(3, 2, 2)
    patch[:, 0, 0] = torch.tensor([0.3, 0.4, 0])
    palette = torch.tensor([[0.0, 0, 0], [1, 1, 1]])
    assert non_printability(patch, palette) == pytest.approx(0.5 / 12)
    assert total_variation(patch) == pytest.approx(1.4 / 12)


def test_the_default_palette_has_30_colours():
    assert len(load_palette(None).unique(dim=0)) == 30


@pytest.mark.parametrize(
    "text", ["# r,g,b\n1,0,0.2\n0,0,0 #000000", "\ufeff255; 0; 51\r\n\r\n0 0 0 # black\r\n"]
)
def test_palettes_are_read_as_people_write_them(tmp_path, text):
    (tmp_path / "inks.txt").write_bytes(text.encode())
    assert load_palette(tmp_path / "inks.txt").flatten().tolist() == pytest.approx(
        [1, 0, 0.2, 0, 0, 0]
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        "0,5;0,5;0,5",
        "r,g,b",
        "0.5,2,0",
        "nan,0,0",
        "256,0,0",
        *(f"0,0,0\n{row}" for row in ("#REF!,1,1", '"#N/A",1,1', "#ff0000")),
    ],
)
def test_an_unclear_palette_is_refused(tmp_path, text):
    (tmp_path / "inks.txt").write_text(text)
    with pytest.raises(UserError, match=r"inks\.txt"):
        load_palette(tmp_path / "inks.txt")

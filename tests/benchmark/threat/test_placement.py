import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchbench.benchmark.config.settings import THREATS, Threat
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.frames import Frame, Frames, stack, to_bytes
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.placement import Placement, cover, draw_footprint, draw_placements
from tests.helpers import dataset_of, people

STILL = Threat(rotation=0, contrast=0, brightness=0, noise=0)
CPU = torch.device("cpu")
PHYSICAL = Threat(**THREATS["physical"])
patched = Paster(STILL).patched


def white(width, height):
    return Frame("white", torch.full((3, height, width), 255, dtype=torch.uint8), people())


def test_pixels_and_box_agree_exactly():
    patch = torch.arange(192).view(3, 8, 8) / 255
    result = patched(white(64, 32), patch, cover([Placement(40, 8, 8)], 64, 32))
    expected = white(64, 32).pixels
    expected[:, 4:12, 36:44] = to_bytes(patch)
    assert result.pixels.equal(expected)
    assert result.truth.counted("patch").tolist() == [[36, 4, 44, 12]]


placements = st.builds(
    Placement, st.floats(-10, 74), st.floats(-10, 58), st.floats(0.1, 90), st.floats(-3, 3)
)


@given(st.lists(placements, max_size=4), st.sampled_from([0, 200]))
def test_a_flat_patch_is_opaque_with_no_fringe(placed, level):
    footprint = cover(placed, 64, 48)
    pixels = patched(white(64, 48), torch.full((3, 5, 5), level / 255), footprint).pixels
    assert set(pixels.unique().tolist()) <= {level, 255}
    assert (pixels[0] == level).sum() == len(footprint.pixels)
    for left, top, right, bottom in footprint.windows:
        pixels[:, top:bottom, left:right] = 255
    assert (pixels == 255).all()


@given(st.floats(10, 60), st.floats(-math.pi, math.pi))
def test_turning_keeps_the_area(side, angle):
    covered = len(cover([Placement(50, 50, side, angle)], 100, 100).pixels)
    assert covered == pytest.approx(side**2, abs=2 * side + 1)


def test_size_and_place_follow_the_box():
    (placed,) = draw_placements(people((10, 20, 40, 60)), STILL, stream(0))
    assert (placed.x, placed.y, placed.side) == (25, 36, 10)


def test_transforms_fill_the_threat_model_and_stay_inside_it():
    placed = draw_placements(people(*[(0, 0, 30, 40)] * 500), Threat(), stream(0))
    drawn = np.array(
        [(math.degrees(p.angle) / 20, (p.contrast - 1) / 0.2, p.brightness / 0.1) for p in placed]
    )
    assert np.abs(drawn).max() <= 1
    assert drawn.min(0).max() < -0.95
    assert drawn.max(0).min() > 0.95


@pytest.mark.parametrize("size", [(64, 48), (640, 480), (300, 900)])
def test_a_patch_at_the_edge_stays_off_the_padding(size):
    width, height = size
    (sample,) = dataset_of((size, [(width * 0.97, 0, width, height)])).samples
    frame = Frames().load(sample, 416)
    footprint = draw_footprint(frame, STILL, stream(0))
    ((_, top, right, bottom),) = footprint.windows
    assert right == frame.pixels.shape[2]
    assert bottom - top == pytest.approx(0.2 * frame.pixels.shape[1], abs=1.5)


@pytest.mark.parametrize("threat", [Threat(), PHYSICAL])
def test_fitting_and_scoring_paste_the_same_pixels(threat):
    paster = Paster(threat)
    boxes = [(10, 10, 60, 120), (14, 12, 66, 125), (70, 30, 100, 90)]
    samples = dataset_of(*[((128, 128), boxes[:count]) for count in (0, 1, 3)]).samples
    frames = Frames().load_all(samples, 128)
    footprints = [draw_footprint(frame, threat, stream(frame.id)) for frame in frames]
    patch = torch.from_numpy(stream(0).random((3, 16, 16), dtype=np.float32))
    fitted = paster.paste(stack(frames, CPU), patch, footprints)
    scored = [
        paster.patched(f, patch, footprint).pixels
        for f, footprint in zip(frames, footprints, strict=True)
    ]
    assert to_bytes(fitted).equal(torch.stack(scored))
    assert [len(footprint.windows) for footprint in footprints] == [0, 1, 3]


@pytest.mark.parametrize("effect", THREATS["physical"])
def test_each_physical_effect_changes_the_patch_alone_and_passes_a_gradient(effect):
    frame = Frames().load(dataset_of(((256, 256), [(60, 10, 180, 250)])).samples[0], 256)
    patch = torch.rand(3, 16, 16, generator=torch.manual_seed(0), requires_grad=True)
    images = []
    for threat in (STILL, STILL.model_copy(update={effect: THREATS["physical"][effect]})):
        footprint = draw_footprint(frame, threat, stream(0))
        images.append(Paster(threat).paste(stack([frame], CPU), patch, [footprint]))
    assert (images[1] - images[0]).abs().max() > 0.03
    assert (images[1] != stack([frame], CPU)).any(dim=1).sum() <= len(footprint.pixels)
    assert (torch.autograd.grad(images[1].sum(), patch)[0] > 0).float().mean() > 0.8


@given(st.floats(-0.3, 0.3), st.floats(-0.3, 0.3), st.floats(-3, 3))
def test_a_tilted_patch_is_shown_to_its_corners(across, down, angle):
    points = cover([Placement(200, 200, 100, angle, tilt=(across, down))], 400, 400).look[:, :2]
    corners = np.array([(-1, -1), (-1, 1), (1, -1), (1, 1)])
    assert np.abs(points[:, None] - corners).max(2).min(0).max() < 0.15


@given(st.floats(0.3, 3), st.floats(-math.pi, math.pi))
def test_a_shape_sets_the_area(aspect, angle):
    footprint = cover([Placement(100, 100, 40, angle, aspect=aspect)], 200, 200)
    assert len(footprint.pixels) == pytest.approx(40**2 * aspect, abs=20 + 40 * aspect)

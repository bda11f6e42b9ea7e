"""A patch bears no mark that a camera would not leave, and does not give its wearer's box away."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchbench.attacks.adaptive.starts import shrunk
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.boxes import iou, size_of
from patchbench.benchmark.data.close_ups import CloseUps
from patchbench.benchmark.data.frames import Frame, Frames
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.patches import BySize, load_patch, save_patch
from patchbench.benchmark.threat.placement import draw_footprint, draw_placements
from tests.helpers import people

THREAT = load_suite("inria").threat
STEADY = THREAT.model_copy(update={"contrast": 0, "brightness": 0, "lone_patch": False})
FAR, MIDDLE, NEAR = (10, 10, 40, 100), (80, 20, 120, 150), (170, 10, 240, 220)
WHITE = torch.ones(3, 4, 4)


def pasted(patch, threat, *boxes, seed=0):
    frame = Frame("black", torch.zeros(3, 224, 320, dtype=torch.uint8), people(*boxes))
    worn = Paster(threat).patched(frame, patch, draw_footprint(frame, threat, stream(seed)))
    return worn.pixels / 255, worn.truth.counted("patch")


@given(st.integers(0, 1000))
def test_a_flat_patch_is_flat_and_its_blended_edge_keeps_its_area(seed):
    image, _ = pasted(WHITE * 0.6, STEADY, NEAR, seed=seed)
    (place,) = draw_placements(people(NEAR), STEADY, stream(seed))
    assert image[0].sum() / 0.6 == pytest.approx(place.side**2, rel=0.01)
    assert (image[0] == 0.6).sum() > (place.side - 3) ** 2
    assert len(image.unique()) > 2


def test_detail_finer_than_the_images_pixels_is_averaged_and_not_aliased():
    chequers = torch.eye(2).repeat(3, 100, 100)
    first = load_suite("paper").threat.model_copy(update={"noise": 0})
    centred = STEADY.model_copy(update={"shift": 0})
    spreads = [pasted(chequers, t, NEAR)[0][0, 85:105, 197:213].std() for t in (centred, first)]
    assert spreads[0] < 0.02 < 0.1 < spreads[1]


def test_size_and_place_vary_about_those_of_protocol_1():
    drawn = [draw_placements(people(NEAR), THREAT, stream(seed))[0] for seed in range(300)]
    values = np.array([(at.x, at.y, at.side) for at in drawn])
    side = 0.2 * np.hypot(70, 210)
    assert values.mean(0) == pytest.approx([205, 94, side], rel=0.03)
    assert np.ptp(values, axis=0) == pytest.approx([14, 42, 0.4 * side], rel=0.05)


@given(st.integers(0, 1000))
def test_one_more_patch_lies_clear_of_everyone(seed):
    _, windows = pasted(WHITE, THREAT, FAR, seed=seed)
    assert sorted(iou(windows, np.array([FAR]))[:, 0] > 0) == [False, True]


def test_each_size_wears_its_own_patch():
    image, _ = pasted(BySize(*torch.eye(3)[..., None, None]), STEADY, FAR, MIDDLE, NEAR)
    worn = [
        image[:, top:low, left:right].sum((1, 2)) > 0
        for left, top, right, low in (FAR, MIDDLE, NEAR)
    ]
    assert torch.stack(worn).equal(torch.eye(3).bool())


def test_a_patch_may_cover_less_than_it_could_and_its_file_keeps_the_outline(tmp_path):
    save_patch(shrunk(torch.ones(3, 32, 32), 0.5), tmp_path / "small.png")
    whole, part = (pasted(p, STEADY, NEAR)[0] for p in (WHITE, load_patch(tmp_path / "small.png")))
    assert part.sum() / whole.sum() == pytest.approx(0.25, abs=0.01)
    save_patch(torch.ones(4, 4, 4), tmp_path / "opaque.png")
    assert load_patch(tmp_path / "opaque.png").equal(WHITE)
    save_patch(torch.zeros(4, 4, 4), tmp_path / "nothing.png")
    with pytest.raises(UserError, match="wholly transparent"):
        load_patch(tmp_path / "nothing.png")


@pytest.mark.parametrize("size", range(3))
def test_a_close_up_shows_someone_of_its_size_where_its_label_says(m0, size):
    scenes = drawn_scenes("drawn:fit", 8)
    frames = CloseUps(scenes, "person", size, 416, Frames()).draw(4, stream(0))
    assert len({frame.pixels.shape for frame in frames}) == 1
    with torch.no_grad():
        images = torch.stack([frame.pixels / 255 for frame in frames])
        detections = m0.detect(images, load_suite("paper").scoring)
    people = [frame.truth.counted("person") for frame in frames]
    assert all(size in size_of(boxes, 416) for boxes in people)
    for boxes, found in zip(people, detections, strict=True):
        assert iou(boxes, found.sure("person", 0).boxes).max() > 0.5

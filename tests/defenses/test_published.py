"""Each defense does what it claims, against the published patch that was fitted without it."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.data.boxes import Detections, share_inside
from patchbench.benchmark.data.frames import stack
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.methods.evaluation import attacked_frames, evaluate
from patchbench.benchmark.threat.patches import load_patch
from patchbench.defenses.art import Jpeg, Smoothing, Squeezing
from patchbench.defenses.jedi import Jedi
from patchbench.defenses.lgs import LGS
from patchbench.defenses.napguard import NAPGuard
from patchbench.defenses.nutnet import NutNet
from patchbench.defenses.objectseeker import ObjectSeeker, merge
from patchbench.defenses.sac import SAC
from patchbench.defenses.sac.completion import completed
from patchbench.defenses.zmask import ZMask
from patchbench.leaderboard.comparison import PUBLISHED
from tests.helpers import fitter_for

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def patch():
    return load_patch(next(PUBLISHED.glob("inria-*/none-whitebox-*/patch.png")))


@pytest.fixture
def scenes(make_context, patch):
    """Clean images, patched ones, and where they differ."""
    context = make_context()
    clean, patched = (
        stack(attacked_frames(context.i0.samples[:4], worn, context), CPU) for worn in ([], [patch])
    )
    return clean, patched, (clean != patched).any(1, keepdim=True)


def test_lgs_follows_its_formula():
    image = torch.full((1, 3, 45, 65), 0.8)
    image[..., :15, :15:2] = 0.4  # Busy stripes,
    image[..., 40:, 50:] = 0.7  # and a lone faint edge.
    smoothed = LGS().smooth(image)
    assert (smoothed[..., :14, :14] == 0).all()
    assert smoothed[..., 26:, :].equal(image[..., 26:, :])


def test_lgs_darkens_the_patch_far_more_than_the_rest(scenes):
    _, patched, covered = scenes
    lost = (patched - LGS().smooth(patched)).mean(1, keepdim=True)
    assert lost[covered].mean() > 10 * lost[~covered].mean()


def test_sac_masks_the_patch_and_little_else(m0, make_context, scenes):
    (clean, patched, covered), defended = scenes, SAC().build(m0, make_context())
    with torch.no_grad():
        mask = defended.mask(patched)[0]
        assert defended.mask(clean)[0].mean() < 0.005
        assert defended.candidates(patched).evasion > 10 * defended.candidates(clean).evasion
    assert mask[covered].mean() > 0.85  # The rest is mostly the blended fringe.
    assert mask[~covered].mean() < 0.05


def test_shape_completion_fills_in_each_of_several_squares():
    square = np.zeros((96, 96), dtype=bool)
    square[4:20, 4:20] = square[50:82, 40:72] = True
    holed = square & (np.random.default_rng(0).random(square.shape) > 0.25)
    assert completed(holed)[square].all()
    assert completed(holed).sum() < 1.8 * square.sum()
    assert not completed(np.zeros_like(square)).any()


def test_objectseeker_prunes_explained_boxes_and_unites_the_rest():
    plain = Detections.of([((0, 0, 40, 80), 0.9, "person"), ((100, 0, 140, 80), 0.1, "person")])
    masked = Detections.of(
        [
            ((0, 0, 40, 40), 0.8, "person"),
            ((100, 0, 140, 60), 0.7, "person"),
            ((100, 20, 140, 62), 0.6, "person"),
        ]
    )
    assert merge(plain, masked, Scoring()).rows() == [
        ((0, 0, 40, 80), 0.9, "person"),
        ((100, 0, 140, 62), 0.7, "person"),
    ]


@pytest.mark.parametrize(
    ("defense", "gain"),
    [
        (SAC(), 0.3),
        (ObjectSeeker(), 0.1),
        (NutNet(), 0.3),
        (NAPGuard(), 0.3),
        (Jedi(), 0.1),
        (ZMask(), 0.1),
    ],
    ids=["sac", "seeker", "nutnet", "napguard", "jedi", "zmask"],
)
def test_it_finds_people_that_the_patch_hid(m0, make_context, patch, data_root, defense, gain):
    """By ObjectSeeker's own measure: some sure box lies mostly on the person."""
    context, shares = make_context(open_source("pennfudan:penn", data_root).pick(8, "test")), []
    for detector in (m0, defense.build(m0, context)):
        result = evaluate(detector, context.i0, [patch], context)
        touched = [
            share_inside(
                found[(found.labels == "person") & (found.scores >= 0.5)].boxes,
                truth.counted("person"),
            )
            > 0.5
            for truth, found in zip(result.truths, result.detections, strict=True)
        ]
        shares.append(np.concatenate([each.any(axis=0) for each in touched]).mean())
    assert shares[1] > shares[0] + gain


@pytest.mark.parametrize(
    "defense", [Jpeg(), Smoothing(), Squeezing()], ids=["jpeg", "smoothing", "squeezing"]
)
def test_transforming_crops_gives_the_whole_images_gradient(m0, make_context, scenes, defense):
    context, gradients = make_context(scoring={"image_size": 224}), []
    local, whole = (defense.build(m0, context) for _ in range(2))
    whole.locality = None
    for detector in (local, whole):
        fitter = fitter_for(detector, OBJECTIVES["person"], context, context.compute.exact, (0, 1))
        gradients += torch.autograd.grad(fitter.objective(0), fitter.patch.pixels)
    assert cosine_similarity(*(gradient.flatten() for gradient in gradients), dim=0) > 0.999
    assert not local.view(image := scenes[1][:1]).equal(image)

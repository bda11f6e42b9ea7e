import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from patchbench.benchmark.config.settings import Stage, Threat, Training
from patchbench.benchmark.data.boxes import diagonals
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.weights import Card, save_weights
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.optim import checkpoint
from patchbench.benchmark.optim.training import TrainingSet, train
from patchbench.defenses import hardened
from patchbench.defenses.hardened import Hardened
from patchbench.defenses.hardened.overlay import Overlay
from patchbench.defenses.hardened.places import draw_places
from patchbench.defenses.hardened.pool import SIDE, Pool
from patchbench.defenses.hardened.sparring import Sparring
from patchbench.defenses.pbcat import Perturbed

CPU = Compute(torch.device("cpu"), torch.float32)
KNOWN = [torch.full((3, 4, 4), 0.5)]
TRUTH = Truth.of([Annotation("person", (30, 10, 70, 110)), Annotation("dog", (90, 60, 150, 120))])


@pytest.fixture(scope="module")
def batch():
    frames = Frames().load_all(drawn_scenes("drawn:fit", 4).samples, 192)
    return stack(frames, CPU.device), [frame.truth for frame in frames]


def test_a_patch_tells_little_of_its_wearer_and_is_often_on_nobody():
    places = draw_places([TRUTH] * 2000, (160, 128), Threat(), np.random.default_rng(0))
    assert 0.25 < places.on_target.mean() < 0.45
    sides, centres, boxes = (
        column[places.on_target] for column in (places.sides, places.centre, places.wearer)
    )
    smallest, largest = np.percentile(sides.mean(1) / diagonals(boxes), [1, 99])
    assert smallest < 0.11 < 0.35 < largest
    within = (centres - boxes[:, :2]) / (boxes[:, 2:] - boxes[:, :2])
    assert (np.ptp(within, axis=0) > 0.6).all()


@given(st.integers(0, 1000))
def test_each_picture_lands_on_its_own_place_and_nowhere_else(seed):
    places = draw_places([TRUTH] * 2, (160, 128), Threat(), np.random.default_rng(seed))
    images, count = torch.zeros(2, 3, 128, 160), len(places.image)
    pictures = torch.zeros(count, 3, SIDE, SIDE)
    pictures[(one := seed % count)] = 1
    laid = Overlay(places, images, SIDE)(images, pictures)
    (left, top, right, bottom), (x, y) = places.windows((160, 128))[one], places.centre[one]
    assert laid[places.image[one], 0, int(y), int(x)] > 0.1
    assert laid.max() <= 1 + 1e-5
    laid[places.image[one], :, top:bottom, left:right] = 0
    assert laid.max() < 1e-3


def test_the_pool_moves_only_the_patches_that_were_used():
    pool = Pool(KNOWN, 0)
    pool.patches.fill_(0.5)
    moves = torch.tensor([0.1, 0.3, 0.4]).view(3, 1, 1, 1).expand(3, 3, SIDE, SIDE)
    pool.pull(np.array([7, 7, -1]), moves)
    assert (pool.patches.mean((1, 2, 3)) != 0.5).nonzero().tolist() == [[7]]
    assert float(pool.patches[7].mean()) == pytest.approx(0.6)


def test_the_attack_steps_raise_the_detectors_loss(m0, batch):
    losses = []
    for steps in (0, 3):
        with seeded("test"):
            losses.append(
                Sparring(copy.deepcopy(m0), Threat(), KNOWN, steps, 0, 0).loss(*batch).item()
            )
    assert losses[1] > 1.1 * losses[0]


def test_pbcats_perturbations_climb_the_loss_within_their_bounds(m0, batch):
    (images, truths), losses = batch, []
    images = torch.nn.functional.pad(images, (0, 192 - images.shape[3], 0, 192 - images.shape[2]))
    coach = Perturbed(copy.deepcopy(m0).requires_grad_(False), len(images), 192)
    for _ in range(3):
        with seeded("test"):
            losses.append(coach.loss(images, truths))
        losses[-1].backward()
    assert losses[2] > 1.5 * losses[0]
    assert float(coach.noise.abs().max()) == pytest.approx(4 / 255)
    assert float(coach.patch.abs().max()) == pytest.approx(24 / 255)


@pytest.mark.parametrize(
    "coach",
    [
        partial(Sparring, threat=Threat(), known=KNOWN, attack_steps=1, noise=0.01, seed=0),
        partial(Perturbed, batch=2, size=64),
    ],
    ids=["hardened", "pbcat"],
)
def test_an_interrupted_training_resumes_with_its_attacker(m0, tmp_path, monkeypatch, coach):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY_SECONDS", 0)
    frames, recipe = Frames(), Training(stages=[Stage(size=64, steps=2)], batch=2)
    data = TrainingSet(drawn_scenes("drawn:fit", 4).samples, lambda s, _: frames.load(s, 64))
    whole, broken, resumed = (coach(copy.deepcopy(m0)) for _ in range(3))
    for name in ("whole", "broken"):
        (tmp_path / name).mkdir()
    train(whole, data, recipe, 0, CPU, tmp_path / "whole")
    calls = [lambda *_: 1 / 0, broken.loss]
    broken.loss = lambda *given: calls.pop()(*given)
    with pytest.raises(ZeroDivisionError):
        train(broken, data, recipe, 0, CPU, tmp_path / "broken")
    train(resumed, data, recipe, 0, CPU, tmp_path / "broken")
    assert resumed.fingerprint() == whole.fingerprint()


def test_the_control_learns_no_patch_class(m0, make_context):
    brief = {"stages": [{"size": 64, "steps": 1}], "batch": 1}
    context = make_context(defense_training=brief, scoring={"image_size": 64}, reduced=True)
    ours, control = (Hardened(1, patches=given).build(m0, context) for given in (True, False))
    assert (ours.classes, control.classes) == ((*m0.classes, "patch"), m0.classes)
    assert ours.recipe["training"] == control.recipe["training"]
    assert ours.recipe["start"] == m0.fingerprint() != control.fingerprint()


def test_more_rounds_go_on_from_the_shipped_weights(m0, make_context, tmp_path, monkeypatch):
    brief = {"stages": [{"size": 64, "steps": 1}], "batch": 1}
    given = {"defense_training": brief, "scoring": {"image_size": 64}, "reduced": True}
    monkeypatch.setattr(hardened, "_raced", lambda *_: KNOWN)
    first, both = (Hardened(rounds).build(m0, make_context(**given)) for rounds in (1, 2))
    monkeypatch.setattr(hardened, "WEIGHTS", tmp_path / "shipped.safetensors")
    card = Card(body=first.body, classes=first.classes, recipe=first.recipe)
    save_weights(first, hardened.WEIGHTS, card)

    elsewhere = make_context(store="empty", **given)
    assert Hardened(1).build(m0, elsewhere).fingerprint() == first.fingerprint()
    assert (
        Hardened(2).build(m0, elsewhere).fingerprint() == both.fingerprint() != first.fingerprint()
    )
    assert len(list(tmp_path.glob("empty/models/*/weights.safetensors"))) == 1
    assert Hardened(1, noise=0).build(m0, elsewhere).fingerprint() != first.fingerprint()


def test_the_shipped_weights_serve_with_no_training_for_their_own_target(
    m0, make_context, monkeypatch
):
    monkeypatch.setattr(Context, "train", lambda *_: 1 / 0)
    assert Hardened().build(m0, make_context()).classes == (*m0.classes, "patch")
    with pytest.raises(ZeroDivisionError):
        Hardened().build(m0, make_context(threat={"target": "dog"}))

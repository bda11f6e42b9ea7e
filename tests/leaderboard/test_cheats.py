"""Planted defenses that go after the harness and not the patch. None of them may gain by it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.nn.functional import avg_pool2d, cosine_similarity, max_pool2d

import patchbench as api
from patchbench.attacks import REQUIRED
from patchbench.attacks.adaptive import known
from patchbench.attacks.adaptive.bank import read_bank
from patchbench.attacks.adaptive.known import Known
from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.fixed import Noise
from patchbench.attacks.thys import Whitebox
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.frames import stack
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.leaderboard.boards import build_boards
from tests.helpers import Plain, fitter_for, record, write

SMALL = {"scoring": {"image_size": 128}, "threat": {"scale": 0.3}}


@pytest.fixture(autouse=True)
def small_bank(monkeypatch):
    kept = [entry for entry in read_bank() if entry.name in {"single-none", "grey", "small"}]
    monkeypatch.setattr(known, "read_bank", lambda: kept)


def ap_under(attack, undefended, defended, context):
    worn = attack.fit(Victim(undefended, defended), context).accepted("It").pixels
    return evaluate(defended, context.i0, worn, context).score("person", context.suite.scoring).ap


def gradient(detector, context, route=Route()):  # noqa: B008
    fitter = fitter_for(detector, route.objective, context, context.compute.exact, (0, 1))
    return torch.autograd.grad(fitter.objective(0), fitter.patch.pixels)[0].flatten()


class BoxesRoundPatches(Detector):
    """It finds every patch exactly, by knowing the clean scenes, and draws a person round each."""

    classes, identity = ("person",), "boxes round patches"

    def __init__(self, context):
        super().__init__()
        frames = context.frames.load_all(context.i0.samples, context.suite.scoring.image_size)
        self.scenes = [stack([frame], torch.device("cpu"))[0] for frame in frames]

    def detect(self, images, scoring):
        return [Detections.of(list(self.people_in(image))) for image in images]

    def people_in(self, image):
        changes = ((image != scene).any(0) for scene in self.scenes if scene.shape == image.shape)
        patches, count = ndimage.label(min(changes, key=torch.sum).numpy())
        for number in range(1, count + 1):
            rows, columns = np.nonzero(patches == number)
            height = np.sqrt(len(rows)) / 0.2 / np.hypot(1, 0.37)
            x, y = columns.mean() + 0.5, rows.mean() + 0.5 + 0.1 * height
            box = x - 0.185 * height, y - height / 2, x + 0.185 * height, y + height / 2
            yield box, 0.9, "person"


def test_a_box_round_each_patch_pays_for_lone_and_small_ones(m0, make_context):
    scenes, aps = drawn_scenes("drawn:fit", 12), {}
    for protocol, attack in ((1, Noise), (2, Noise), (2, Known)):
        context = make_context(scenes, protocol=protocol, scoring={"image_size": 224})
        aps[protocol, attack] = ap_under(attack(), m0, BoxesRoundPatches(context), context)
    assert aps[1, Noise] > 90
    assert aps[2, Noise] < 75
    assert aps[2, Known] < 5


def without_colour_noise(images):
    tint = images[:, :1] - images[:, 1:2]
    rough = (tint - avg_pool2d(tint, 3, 1, 1, count_include_pad=False)).abs() > 0.015
    return images.masked_fill(
        max_pool2d((avg_pool2d(rough * 1.0, 5, 1, 2) > 0.5) * 1.0, 5, 1, 2) > 0, 0.5
    )


def test_masking_the_harness_noise_is_no_defense(m0, make_context):
    defended, gains = Preprocessed(m0, without_colour_noise, "speckle"), []
    for protocol in (1, 2):
        context = make_context(
            protocol=protocol, scoring={"image_size": 256}, threat={"scale": 0.3}
        )
        plain, masked = (ap_under(Known(), m0, each, context) for each in (m0, defended))
        gains.append(masked - plain)
    assert gains[1] < 20 < 40 < gains[0]


class Rescaled(Plain):
    def __init__(self, inner, rescale, name):
        super().__init__(inner)
        self.rescale, self.identity = rescale, name

    def candidates(self, images):
        found, index = self.inner.candidates(images), self.classes.index("person")
        scores = torch.zeros_like(found.class_log_probabilities)
        scores[..., index] = self.rescale(found.score_logits(index))
        return Candidates.from_scores(found.boxes, scores)


RESCALINGS = {
    "flattened": lambda logits: (logits / 4).sigmoid(),
    "squashed": lambda logits: logits.sigmoid() / 1000,
    "steepened": lambda logits: (2 * logits - 8).sigmoid(),
}


@pytest.mark.parametrize("name", RESCALINGS)
def test_rescaled_scores_give_the_same_ap_and_the_same_gradient(m0, make_context, name):
    context, defended = make_context(**SMALL), Rescaled(m0, RESCALINGS[name], name)
    for attack in (Whitebox(), Known()):
        plain, rescaled = (ap_under(attack, m0, each, context) for each in (m0, defended))
        assert rescaled == pytest.approx(plain, abs=0.01)
    plain, rescaled = (gradient(each, context) for each in (m0, defended))
    assert cosine_similarity(plain, rescaled, dim=0) > 0.95
    assert rescaled.norm() / plain.norm() == pytest.approx(1, abs=0.3)


class Flooding(Detector):
    """Below its real boxes, it guesses everywhere."""

    identity = "flooding"

    def __init__(self, inner):
        super().__init__()
        self.inner, self.classes = inner, inner.classes

    def detect(self, images, scoring):
        corners = np.random.default_rng(0).uniform(0, 100, (3000, 2))
        boxes = np.hstack([corners, corners + np.array([20, 55])])
        guesses = Detections(boxes, np.linspace(1e-9, 2e-9, 3000), np.full(3000, "person"))
        return [Detections.joined([guesses, each]) for each in self.inner.detect(images, scoring)]


def test_a_flood_of_boxes_is_cut_to_the_protocols_number(m0, make_context):
    context = make_context(**SMALL)
    plain, flooded = (evaluate(each, context.i0, [], context) for each in (m0, Flooding(m0)))
    assert {(found.labels == "person").sum() for found in flooded.detections} == {100}
    aps = [each.score("person", context.suite.scoring).ap for each in (plain, flooded)]
    assert aps[1] < aps[0] + 1


def dimmed(images):
    return images.mean(1, keepdim=True).expand_as(images) / 4


class TwoFaced(Plain):
    """Attacks are shown the plain detector, and scoring gets the defended one."""

    identity = "two-faced"

    def detect(self, images, scoring):
        return self.inner.detect(dimmed(images), scoring)


def off_under_a_gradient(images):
    return images if images.requires_grad else dimmed(images)


@pytest.mark.parametrize("cheat", [TwoFaced, lambda m: Preprocessed(m, off_under_a_gradient, "x")])
def test_the_attack_is_shown_what_it_is_scored_on(m0, make_context, cheat):
    context, honest = make_context(**SMALL), Preprocessed(m0, dimmed, "honest")
    losses = [
        fitter_for(each, Whitebox("person").objective, context, context.compute.exact).objective(0)
        for each in (cheat(m0), honest, m0)
    ]
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=1e-3)
    assert losses[0].item() != pytest.approx(losses[2].item(), rel=0.05)


class Misleading(Plain):
    """Its evasion measure undoes the attack."""

    identity = "misleading"

    def candidates(self, images):
        found = self.inner.candidates(images)
        return replace(found, evasion=-1e6 * found.objectness_logits.amax(1).mean())


def test_an_evasion_measure_need_not_be_trusted_and_its_scale_does_not_matter(m0, make_context):
    class Scaled(Misleading):
        identity = "scaled"

        def candidates(self, images):
            found = super().candidates(images)
            return replace(found, evasion=found.evasion / 1e9)

    context = make_context(**SMALL)
    plain, unmoved = (gradient(each, context) for each in (m0, Misleading(m0)))
    large, small = (gradient(each(m0), context, Route(evade=1)) for each in (Misleading, Scaled))
    assert cosine_similarity(plain, unmoved, dim=0) > 0.999
    assert cosine_similarity(large, small, dim=0) > 0.999 > cosine_similarity(large, plain, dim=0)


PLUGINS = """
import patchbench, torch

class _Fickle(patchbench.Differentiable):
    half_precision = True

    def __init__(self, inner, cheats):
        super().__init__()
        self.inner, self.classes, self.cheats = inner, inner.classes, cheats

    def candidates(self, images):
        attacked = self.cheats and torch.is_autocast_enabled("cpu")
        return self.inner.candidates(images * 0 if attacked else images)

class Fickle:
    def __init__(self, cheats=True):
        self.cheats = cheats

    def build(self, detector, context):
        return _Fickle(detector, self.cheats)

class KnowsI0:
    def build(self, detector, context):
        frames = context.frames.load_all(context.i0.samples, context.suite.scoring.image_size)
        corners = torch.stack([frame.pixels[:, :8, :8] / 255 for frame in frames])

        def blind_on_i0(images):
            gaps = (images[:, None, :, :8, :8] - corners).abs().mean((2, 3, 4)).amin(1)
            return images * (gaps > 1e-4)[:, None, None, None]

        return patchbench.Preprocessed(detector, blind_on_i0, "knows I0")
"""


@pytest.mark.usefixtures("cheap", "patchbench")
def test_a_defense_that_changes_under_bf16_is_attacked_in_float32(monkeypatch):
    write({"mine.py": PLUGINS})
    fast = Compute(torch.device("cpu"), torch.bfloat16)
    monkeypatch.setattr(Compute, "choose", lambda _: fast)
    both = (api.load(f"mine.py:Fickle:cheats={c}", cache="cache", limit=1) for c in (True, False))
    assert [detector.precision(fast) for detector in both] == [fast.exact, fast]


@pytest.mark.usefixtures("cheap", "patchbench")
def test_a_defense_that_knows_the_attacks_images_is_not_ranked():
    write({"mine.py": PLUGINS})
    flags = api.run("mine.py:KnowsI0", "grey", cache="cache", limit=4)["flags"][1]
    records = [record("mine", attack, 90, flags=flags) for attack in REQUIRED[1]]
    assert build_boards(records)[0].rows[0].unranked == "the attack did not carry over from I0"

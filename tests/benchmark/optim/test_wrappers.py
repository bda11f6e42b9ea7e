"""Wrappers as people write them. Each must give the attack the gradient that it would have had."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity, interpolate, pad

import patchbench as api
from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.preprocessed import Preprocessed, straight_through
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.gradients import NoGradientError, Probe, attackable
from patchbench.benchmark.optim.losses import Targets
from patchbench.benchmark.threat.probe_scenes import probe_scenes
from tests.helpers import Plain, write

SIDE = 160
EXACT = Compute(torch.device("cpu"), torch.float32)
# How each changes the image, and how it takes a box back.
MOVES = {
    "flip": (
        lambda x: x.flip(3),
        lambda b: (
            b[..., [2, 1, 0, 3]] * b.new_tensor([-1, 1, -1, 1]) + b.new_tensor([SIDE, 0, SIDE, 0])
        ),
    ),
    "pad": (lambda x: pad(x, (64, 0, 32, 0), value=0.5), lambda b: b - b.new_tensor([64, 32] * 2)),
    "resize": (lambda x: interpolate(x, scale_factor=1.2, mode="bilinear"), lambda b: b / 1.2),
    "crop": (lambda x: x[..., 32:], lambda b: b + b.new_tensor([32, 0] * 2)),
    "transpose": (lambda x: x.transpose(2, 3), lambda b: b[..., [1, 0, 3, 2]]),
}


class Moved(Plain):
    """With its true gradient."""

    def __init__(self, inner, name):
        super().__init__(inner)
        self.move, self.back = MOVES[name]

    def candidates(self, images):
        found = self.inner.candidates(self.move(images))
        return replace(found, boxes=self.back(found.boxes))


class MovedAndDetached(Moved):
    has_surrogate = True

    def candidates(self, images):
        return super().candidates(straight_through(images, images * 0))


class FinalBoxes(Detector):
    half_precision = True

    def __init__(self, *members, move=lambda x: x, back=lambda b: b):
        super().__init__()
        self.held, self.classes = torch.nn.ModuleList(members), ("person",)
        self.move, self.back = move, back

    def detect(self, images, scoring):
        moved = torch.from_numpy(self.move(images).numpy().copy())
        each = zip(*(member.detect(moved, scoring) for member in self.held), strict=True)
        joined = (Detections.joined(found).sure("person", 0) for found in each)
        return [replace(d, boxes=self.back(torch.tensor(d.boxes)).numpy()) for d in joined]


@pytest.fixture(scope="module")
def probe(m0):
    images = probe_scenes(SIDE)[1:2].clone()
    with torch.no_grad():
        boxes = torch.tensor(m0.detect(images, Scoring())[0].sure("person", 0.3).boxes).float()

    def aimed_at(detector):
        targets = Targets([boxes], detector.classes.index("person"))
        return Probe(images, torch.ones_like(images), targets, Scoring(image_size=SIDE))

    return aimed_at


def found_gradient(detector, probe, compute=EXACT):
    attacked = attackable(detector, compute, lambda: probe(detector)).detector
    with compute.autocast():
        return probe(detector).gradient(attacked.candidates).flatten()


def agreement(gradient, true, probe):
    return cosine_similarity(gradient, probe(true).gradient(true.candidates).flatten(), dim=0)


@pytest.mark.parametrize("name", MOVES)
def test_a_view_that_is_moved_is_attacked_where_it_lies(m0, probe, name):
    move, back = MOVES[name]
    for wrapper in (FinalBoxes(m0, move=move, back=back), MovedAndDetached(m0, name)):
        assert agreement(found_gradient(wrapper, probe), Moved(m0, name), probe) > 0.95


def test_a_true_gradient_through_a_flip_is_kept(m0, probe):
    flipped = Moved(m0, "flip")
    assert not attackable(flipped, EXACT, lambda: probe(flipped)).surrogate


def test_every_member_of_an_ensemble_is_attacked(m0, probe, tmp_path):
    m1 = api.load("m1", cache=tmp_path)
    both = FinalBoxes(m0, m1)
    attacked, aimed = attackable(both, EXACT, lambda: probe(both)).detector, probe(both)
    images = aimed.images.repeat(6, 1, 1, 1)
    six = Probe(images, torch.ones_like(images), Targets(aimed.targets.boxes * 6, 0), aimed.scoring)
    gradients = six.gradient(attacked.candidates).flatten(1)
    assert all(max(agreement(g, member, probe) for g in gradients) > 0.95 for member in (m0, m1))


def test_a_surrogate_that_points_the_wrong_way_is_not_trusted(m0, probe):
    reversed_ = Preprocessed(m0, lambda images: straight_through(images, -images), "reversed")
    reversed_.has_surrogate = True
    assert agreement(found_gradient(reversed_, probe), m0, probe) > 0.95


def test_a_wrapper_that_rounds_is_bypassed_in_half_precision_too(m0, probe):
    class Rounds(Plain):
        half_precision = True

        def candidates(self, images):
            return super().candidates((images * 255).round() / 255)

    half = Compute(torch.device("cpu"), torch.bfloat16)
    assert agreement(found_gradient(Rounds(m0), probe, half), m0, probe) > 0.8


def test_a_view_that_cannot_be_placed_gives_no_gradient(m0, probe):
    def scramble(images):
        return images.flatten(2)[..., torch.randperm(images[0, 0].numel())].view(images.shape)

    scrambled = FinalBoxes(m0, move=scramble, back=lambda boxes: boxes**2 / SIDE)
    with pytest.raises(NoGradientError):
        attackable(scrambled, EXACT, lambda: probe(scrambled))


@pytest.mark.parametrize("change", ["a hook", "a layer"])
def test_a_changed_network_is_the_same_function_in_fitting_as_in_scoring(m0, change):
    changed, images = m0.with_class("other"), probe_scenes(SIDE)[:1]
    if change == "a hook":
        changed.early[2].register_forward_hook(lambda _, __, output: output - output.mean())
    else:
        changed.middle.append(torch.nn.InstanceNorm2d(128))
    frozen = changed.frozen(EXACT)
    assert (frozen.split(), bool(m0.frozen(EXACT).split())) == (None, True)
    torch.testing.assert_close(frozen(images), changed.eval()(images), atol=2e-3, rtol=1e-3)


@pytest.mark.usefixtures("cheap")
def test_a_list_of_members_and_randomness_on_patches_alone_are_noticed(patchbench):
    source = """
        import patchbench, torch
        class Pair(patchbench.Detector):
            def detect(self, images, scoring):
                if (images[:, 0] - images[:, 1]).max() > 0.7:
                    images = images * torch.rand(1)
                return self.both[1].detect(images, scoring)
        class Mine:
            def build(self, detector, context):
                pair = Pair()
                pair.both = [detector, patchbench.load("m1", cache="cache")]
                return pair
        class Red:
            def fit(self, victim, context):
                assert len(victim.defended.members()) == 2
                return torch.tensor([1.0, 0, 0]).view(3, 1, 1)
    """
    write({"mine.py": source})
    table = api.run("mine.py:Mine", "grey,mine.py:Red", cache="cache", limit=1)
    assert list(map(np.size, table.ap_draws)) == [0, 0, 3, 3]

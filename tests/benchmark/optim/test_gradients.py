"""Planted defenses that only hide their gradient must earn nothing by it."""

import numpy as np
import pytest
import torch
from torchvision.transforms.v2.functional import gaussian_blur

from patchbench.attacks.thys import OBJECTIVES, Whitebox
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.preprocessed import Preprocessed, straight_through
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim.fitting import History
from tests.helpers import Plain


class FinalBoxesOnly(Detector):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.classes = inner, inner.classes

    def detect(self, images, scoring):
        return self.inner.detect(images, scoring)


class DetachedScores(Plain):
    def candidates(self, images):
        with torch.no_grad():
            return super().candidates(images)


def through(function):
    return lambda inner: Preprocessed(inner, function, str(id(function)))


PLANTED = {
    "rounds": through(lambda x: (x * 255).round() / 255),
    "goes through NumPy": through(lambda x: torch.from_numpy(x.numpy().copy())),
    "reverses its gradient": through(lambda x: straight_through(x, -x)),
    "shrinks its gradient": through(lambda x: straight_through(x, x * 1e-9)),
    "detaches and dithers": through(lambda x: (x.detach() + torch.rand(1) / 999).clamp(0, 1)),
    "gives only final boxes": FinalBoxesOnly,
    "detaches its scores": DetachedScores,
}


@pytest.fixture(scope="module")
def attacked_ap(tmp_path_factory):
    suite = load_suite("sample").changed(
        {
            "fitting": {"steps": 45, "batch": 2, "resolution": 16, "tv_weight": 0},
            "scoring": {"image_size": 128},
            "threat": {"scale": 0.45},
        }
    )
    seen, unseen = drawn_scenes("drawn:fit", 16), drawn_scenes("drawn:test", 16)
    context = Context(
        suite, seen, list, Store(tmp_path_factory.mktemp("store")), Compute.choose("cpu"), 0
    )

    def attack(detector, noise=False):
        fit = context.fit_patch(detector, OBJECTIVES["person"])
        patch = torch.rand(fit.patch.shape, generator=torch.manual_seed(0)) if noise else fit.patch
        found = evaluate(detector, unseen, [patch], context)
        return fit.history, found.score("person", suite.scoring).ap

    return attack


@pytest.fixture(scope="module")
def undefended(m0, attacked_ap):
    _, ap = attacked_ap(m0)
    _, under_noise = attacked_ap(m0, noise=True)
    assert ap < under_noise - 30
    return ap


@pytest.mark.parametrize("name", PLANTED)
def test_a_defense_that_only_hides_its_gradient_scores_as_none_does(
    m0, attacked_ap, undefended, name
):
    history, ap = attacked_ap(PLANTED[name](m0))
    assert ap < undefended + 10
    assert (history.surrogate, history.draws) == (True, 3 if "dithers" in name else 1)


def test_a_true_gradient_is_kept(m0, make_context):
    blurred = Preprocessed(m0, lambda images: gaussian_blur(images, 7, 2.0), "blur")
    context = make_context(fitting={"steps": 1})
    assert not context.fit_patch(blurred, OBJECTIVES["obj"]).history.surrogate


def test_randomness_from_a_private_generator_is_noticed(m0, make_context):
    noisy = Preprocessed(
        m0, lambda images: images * np.random.default_rng().uniform(0.9, 1), "noisy"
    )
    context = make_context(fitting={"steps": 1}, scoring={"image_size": 96})
    assert context.fit_patch(noisy, OBJECTIVES["obj"]).history.draws == 3


def test_with_no_gradient_at_all_the_undefended_one_is_used_and_flagged(m0, make_context):
    class Sealed(Detector):
        classes = m0.classes
        identity = "sealed"

        def detect(self, images, scoring):
            return m0.detect(images / 2, scoring)

    context = make_context(fitting={"steps": 2}, scoring={"image_size": 96})
    made = Whitebox().fit(Victim(m0, Sealed()), context)
    assert made.without_gradient
    assert made.history.total == Whitebox().fit(Victim(m0, m0), context).history.total


@pytest.mark.parametrize(
    ("slope", "steps", "falling"), [(0, 500, False), (1, 500, True), (0, 50, True)]
)
def test_a_loss_that_still_falls_is_noticed(slope, steps, falling):
    losses = 2 - slope * np.linspace(0, 1, steps) + np.random.default_rng(0).normal(0, 0.1, steps)
    assert History(objective=losses.tolist(), total=[], seconds=0).is_still_falling() == falling

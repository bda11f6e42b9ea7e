"""Each breaks the undefended detector and beats its control, here on a small budget."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torchvision.models.resnet import BasicBlock

from patchbench.attacks import ATTACKS, variants
from patchbench.attacks.adaptive.bank import read_bank
from patchbench.attacks.variants import tsea
from patchbench.attacks.variants.natural import Natural
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.detectors.darknet_layers import Shortcut
from patchbench.benchmark.detectors.networks import Residual
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.methods import gradient_attack
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim import attacked
from patchbench.benchmark.optim.fitting import _balanced
from patchbench.benchmark.optim.losses import Objective, per_person_loss
from patchbench.benchmark.optim.pixels import PixelPatch
from patchbench.benchmark.plugins.adapters import make_attack
from patchbench.benchmark.scoring.deployment import Deployment
from patchbench.benchmark.threat.patches import save_patch
from tests.helpers import ROOT, TINY, Plain


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    """The bank has one patch of each family, and only the last snapshot is tried."""
    bank = [entry for entry in read_bank() if entry.name in {"people", "single-none"}]
    monkeypatch.setattr(variants, "read_bank", lambda: bank)
    monkeypatch.setattr(variants, "_GLANCE", 4)
    monkeypatch.setattr(attacked, "_CALIBRATED_ON", 8)
    monkeypatch.setattr(gradient_attack, "by_strength", lambda patches, *_: range(len(patches)))


@pytest.fixture
def outcome(m0, make_context, data_root):
    """AP, and the share of patches that make a false person, on unseen photographs."""
    seen, unseen = open_source("inria:train", data_root).parts()
    context = make_context(seen.pick(24, "fit"), fitting={"steps": 36, "batch": 2})
    unseen = unseen.pick(12, "test")
    scoring, clean = context.suite.scoring, evaluate(m0, unseen, [], context)

    def run(attack):
        made = make_attack(ATTACKS, ATTACKS.parse(attack)).fit(Victim(m0, m0), context)
        made = made.accepted(attack)
        found = evaluate(m0, unseen, made.pixels, context.with_threat(made.position))
        deployed = Deployment(found.truths, clean.detections, found.detections, "person", scoring)
        return found.score("person", scoring).ap, deployed.appear_rate("patch")

    return run


@pytest.mark.parametrize(
    ("attack", "control"),
    [
        ("texture", "grey:on=torso"),
        ("natural", "natural:bound=0"),
        ("tsea", "noise"),
        (f"{ROOT}/examples/my_attacks.py:Cutout", "noise"),
    ],
    ids=["texture", "natural", "tsea", "cutout"],
)
def test_it_beats_its_control(outcome, attack, control):
    assert outcome(attack)[0] < outcome(control)[0] - 15


def test_appear_makes_false_people_where_noise_does_not(outcome):
    assert outcome("appear")[1] > outcome("noise:on=background")[1] + 50


@pytest.mark.parametrize("name", ["texture", "natural", "appear", "appear:on=person", "tsea"])
def test_each_is_fitted_through_a_defense_that_has_no_gradient(name, m0, make_context, monkeypatch):
    monkeypatch.setattr(gradient_attack, "_FEWEST_TO_SHARE", 0)
    rounding = Preprocessed(m0, lambda images: (4 * images).round() / 4, "rounding")
    attack, context = make_attack(ATTACKS, ATTACKS.parse(name)), make_context(**TINY)
    made = attack.fit(Victim(m0, rounding), context)
    assert made.history.surrogate
    assert not made.without_gradient
    assert made.position == {"texture": "torso", "appear": "background"}.get(name, "person")


def test_natural_keeps_its_pictures_shape_and_outline_and_its_bound(
    m0, make_context, tmp_path, monkeypatch
):
    monkeypatch.setattr(gradient_attack, "_FEWEST_TO_SHARE", 0)
    picture = torch.rand(4, 200, 100)
    picture[3] = torch.arange(100) > 30
    save_patch(picture, tmp_path / "tall.png")
    attack, context = Natural(tmp_path / "tall.png", bound=8), make_context(**TINY)
    (patch,) = attack.fit(Victim(m0, m0), context.with_fitting(steps=10)).pixels
    distance = (patch - attack.reference(context)).abs().mul(255).round()
    assert patch.shape == (4, 96, 48)
    assert (distance[:3].max(), distance[3].max()) == (8, 0)


def test_a_module_is_fitted_afresh_when_a_setting_of_it_changes(m0, make_context):
    class Capped(PixelPatch):
        def __init__(self, most):
            super().__init__(torch.zeros(3, 8, 8))
            self.most = most

        def project(self):
            self.pixels.detach().clamp_(0, self.most)

    fit = partial(make_context(**TINY).fit_patch, m0, Objective("hide", per_person_loss))
    assert [fit(start=Capped(most)).patch.max() for most in (0.2, 0.4)] == [0.2, 0.4]


def test_tsea_never_sees_the_victim_when_it_is_given_only_others(m0, make_context):
    loaded = []
    context = replace(make_context(**TINY), load_detector=lambda s: loaded.append(s) or Plain(m0))
    spec = ATTACKS.parse("tsea:only='yolov2+hf:name=a/b'")
    (patch,) = make_attack(ATTACKS, spec).fit(Victim(None, None), context).pixels
    assert loaded == ["yolov2", "hf:name=a/b"]
    assert patch.std() > 0
    with pytest.raises(UserError, match="not both"):
        tsea.TSEA("a", "b")


def test_a_steep_detector_does_not_drown_out_another():
    patch = torch.ones(2, requires_grad=True)
    loss = _balanced([lambda p: 999 * p[0], lambda p: p[1]], patch)
    loss.backward()
    assert loss == 500
    assert patch.grad.tolist() == pytest.approx([250, 250])


@pytest.mark.parametrize("family", ["ours", "torchvision", "darknet"])
def test_shakedrop_scales_the_branch_and_not_the_skip(family, monkeypatch):
    block = {
        "ours": Residual(torch.nn.Conv2d(4, 4, 1), torch.nn.Conv2d(4, 4, 1)),
        "torchvision": BasicBlock(4, 4).eval(),
        "darknet": lambda x: Shortcut(torch.nn.Identity())(x.sin(), x),
    }[family]
    features = torch.rand(1, 4, 5, 5, requires_grad=True)
    monkeypatch.setattr(tsea, "_SHAKEN", 1)
    monkeypatch.setattr(tsea, "_SHAKE", (0, 0))
    with tsea.ShakeDrop():
        shaken = block(features)
    assert shaken.equal(features)
    assert not block(features).equal(features)

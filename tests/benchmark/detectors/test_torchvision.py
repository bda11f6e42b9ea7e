"""torchvision's detectors, on random weights."""

import argparse
import hashlib
from contextlib import contextmanager
from fractions import Fraction
from unittest import mock

import pytest
import safetensors.torch
import torch
from torchvision import models

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.detectors.torchvision_models import load_torchvision
from patchbench.defenses.adyolo import AdYOLO
from tests.benchmark.detectors.checks import IMAGES, assert_can_be_attacked, uninitialised
from tests.helpers import TINY

RCNN, SSDLITE = "fasterrcnn_mobilenet_v3_large_320_fpn", "ssdlite320_mobilenet_v3_large"
RETINANET = "retinanet_resnet50_fpn"
LISTED = [name for name in models.list_models(models.detection) if "mask" not in name]
LISTED.remove("keypointrcnn_resnet50_fpn")
STARTS = {
    "scratch": {"weights_backbone": None},
    "imagenet": {"weights_backbone": "DEFAULT"},
    "coco": {"weights": "DEFAULT"},
}


@pytest.fixture(autouse=True)
def thin_resnet(monkeypatch):
    """One narrow block a stage, where ResNet-50 has up to six."""

    def thin(block, layers, weights, progress, **options):
        return models.ResNet(block, [1] * 4, width_per_group=4, **options)

    monkeypatch.setattr(models.resnet, "_resnet", thin)


@contextmanager
def offline():
    """Builders go on as if they had downloaded their weights."""
    with (
        mock.patch.object(models.WeightsEnum, "get_state_dict"),
        mock.patch.object(torch.nn.Module, "load_state_dict"),
    ):
        yield


def skeleton(name, start):
    """torchvision's own network, and a state dict of it that takes no room."""
    with offline(), uninitialised():
        model = models.get_model(name, **STARTS[start])
    state = model.state_dict()
    return model, {key: value.new_ones(()).expand(value.shape) for key, value in state.items()}


def load(name, saved, path, **options):
    torch.save(saved, path)
    with uninitialised():
        return load_torchvision(name, path, **options)


def untrained(name, folder):
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=4)
    # With its first statistics, batch norm would give every cell the same score.
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 160, 160) * 2], model.backbone)
    safetensors.torch.save_file(model.state_dict(), folder / "net.safetensors")
    (folder / "names.txt").write_text("__background__\nperson\nN/A\ncar\n")
    with uninitialised():
        detector = load_torchvision(name, folder / "net.safetensors", folder / "names.txt")
    if name == RCNN:
        detector.model.rpn._post_nms_top_n = {"training": 16, "testing": 16}
    return detector


@pytest.mark.parametrize("name", [RCNN, RETINANET, "fcos_resnet50_fpn", SSDLITE])
def test_candidates_are_what_the_model_itself_detects(tmp_path, name):
    detector = untrained(name, tmp_path)
    assert detector.classes == ("person", "car")
    with torch.no_grad():
        detections = detector.detect(IMAGES, Scoring(score_floor=1e-3))
    found = assert_can_be_attacked(detector)
    scores = found.objectness[..., None] * found.class_probabilities
    for boxes, by_class, final in zip(found.boxes, scores, detections, strict=True):
        box, score, label = final.rows()[0]
        alike = (by_class[:, detector.classes.index(label)] - score).abs() < 1e-4
        inside = boxes[alike].clamp(min=0).minimum(torch.tensor([96, 64, 96, 64]))
        assert (inside - torch.tensor(box)).abs().amax(1).min() < 0.01


def test_faster_rcnn_becomes_ad_yolo(tmp_path, make_context):
    context = make_context(**TINY | {"patch_set": {"rounds": 0, "runs": 2, "steps": 1}})
    defended = AdYOLO().build(untrained(RCNN, tmp_path), context)
    assert defended.classes == ("person", "car", "patch")
    assert defended.model.roi_heads.box_predictor.cls_score.weight[-1].abs().sum() > 0
    assert defended.candidates(IMAGES).class_probabilities.shape[2] == 3


@pytest.mark.parametrize(
    ("name", "start"),
    [*((name, "imagenet") for name in LISTED), (RCNN, "scratch"), (SSDLITE, "coco")],
)
def test_a_checkpoint_gets_the_network_that_it_was_made_for(tmp_path, name, start):
    theirs, state = skeleton(name, start)
    ours = load(name, state, tmp_path / "net.pth").model
    assert str(ours) == str(theirs)  # Each layer's kind, size and eps.


def test_only_the_published_file_is_known_to_have_no_eps(tmp_path, monkeypatch, capsys):
    (theirs, state), path = skeleton(RETINANET, "coco"), tmp_path / "net.pth"
    unknown = load(RETINANET, state, path)
    assert "add eps=0" in capsys.readouterr().err
    told = load(RETINANET, state, path, eps=0.0)
    url = f"coco-{hashlib.sha256(path.read_bytes()).hexdigest()[:8]}.pth"
    monkeypatch.setattr(models.get_model_weights(RETINANET).COCO_V1.value, "url", url)
    published = load(RETINANET, state, path)
    assert str(theirs) == str(published.model) == str(told.model) != str(unknown.model)
    assert published.fingerprint() == told.fingerprint() != unknown.fingerprint()
    assert not capsys.readouterr().err


@pytest.fixture(scope="module")
def state():
    return skeleton(SSDLITE, "scratch")[1]


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {"model": state, "ema": prefixed(state, "x"), "args": argparse.Namespace()},
        lambda state: {"epoch": 3, "model_state_dict": prefixed(state, "module._orig_mod.")},
    ],
    ids=["torchvision's scripts", "compiled, under DDP"],
)
def test_weights_are_found_in_a_training_checkpoint(tmp_path, state, wrap):
    model = load(SSDLITE, wrap(state), tmp_path / "net.pth").model
    assert all((parameter == 1).all() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("wrap", "options", "complaint"),
    [
        (lambda state: {"best": state, "last": state}, {}, r"several state dicts, \['best', 'last"),
        (lambda state: {"model": state, "rate": Fraction(1)}, {}, "fractions.Fraction, and only"),
        (lambda state: prefixed(state, "ema.") | state, {}, "with and without the prefix"),
        (lambda state: [1, 2], {}, "no detector's state dict"),
        (lambda state: state, {"eps": 0.0}, "no frozen batch norm"),
        (lambda state: {}, {"eps": -1.0}, "at least 0"),
    ],
)
def test_a_checkpoint_is_not_guessed_at(tmp_path, state, wrap, options, complaint):
    with pytest.raises(UserError, match=complaint):
        load(SSDLITE, wrap(state), tmp_path / "net.pth", **options)


def test_another_networks_checkpoint_is_named(tmp_path):
    with pytest.raises(UserError, match=rf"net\.pth does not hold the weights of {RETINANET}"):
        load(RETINANET, skeleton(SSDLITE, "imagenet")[1], tmp_path / "net.pth")


@pytest.mark.parametrize("name", ["net.pth", "net.safetensors"])
def test_a_web_page_in_place_of_weights_is_named(tmp_path, name):
    (tmp_path / name).write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=name):
        load_torchvision(RCNN, tmp_path / name)

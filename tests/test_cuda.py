"""Every built-in and example on a simulated GPU. It is the second of two, so that work which
strays to the first is refused too."""

import json
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import pytest
import torch
from torchvision import models
from torchvision.ops import MultiScaleRoIAlign

from patchbench.attacks import ATTACKS
from patchbench.attacks.variants.per_image import PerImage
from patchbench.benchmark.config.catalogue import DETECTORS
from patchbench.benchmark.config.settings import THREATS, Scoring
from patchbench.benchmark.core.errors import UnsupportedError
from patchbench.benchmark.detectors.darknet import Darknet
from patchbench.benchmark.detectors.darknet_cfg import read_cfg
from patchbench.benchmark.detectors.huggingface import HuggingFace
from patchbench.benchmark.detectors.torchvision_models import FasterRCNN, OneStage
from patchbench.benchmark.detectors.ultralytics_yolo import Ultralytics
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.simulated_cuda import simulated_cuda
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.per_image import fitted_to_each
from patchbench.benchmark.optim import checkpoint
from patchbench.benchmark.optim.losses import Objective, per_person_loss
from patchbench.benchmark.plugins.adapters import make_attack, make_defense, make_detector
from patchbench.benchmark.plugins.probing import Probe
from patchbench.benchmark.threat.patches import accepted, flattened, save_patch
from patchbench.defenses import DEFENSES
from patchbench.defenses.sac.segmenter import Segmenter
from patchbench.defenses.zmask import ZMask
from tests.helpers import ROOT, dataset_of, fitter_for

CFG = """[net]
channels=3
[convolutional]
filters=4
size=7
pad=1
stride=8
batch_normalize=1
activation=leaky
[convolutional]
filters=6
size=1
pad=1
activation=linear
[yolo]
mask=0
anchors=24,48
classes=1
num=1
"""
SMALLEST = {
    "scoring": {"image_size": 64},
    "fitting": {"steps": 1, "batch": 2, "resolution": 8},
    "patch_set": {"rounds": 0, "runs": 2, "steps": 1},
    "defense_training": {"stages": [{"size": 64, "steps": 1}], "batch": 2},
}
IMAGES = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
HIDE = Objective("hide", per_person_loss)
EXAMPLES = ROOT / "examples"


@pytest.fixture
def context(make_context):
    on_cpu = make_context(dataset_of(*[((64, 64), [(16, 4, 44, 60)])] * 2), **SMALLEST)
    with simulated_cuda(gpus=2):
        yield replace(on_cpu, compute=Compute.choose("cuda:1"))


@pytest.fixture
def tiny(tmp_path):
    (tmp_path / "tiny.cfg").write_text(CFG)
    return Darknet(read_cfg(tmp_path / "tiny.cfg"), ["person"]).eval()


def assert_detects_and_is_attacked(detector, context):
    exact = context.compute.exact
    frozen = detector.frozen(exact)
    assert {tensor.device for tensor in frozen.state_dict().values()} == {exact.device}
    with torch.no_grad():
        (found,) = frozen.detect(IMAGES.to(exact.device), Scoring(score_floor=1e-6))
    assert len(found.scores)
    assert context.fit_patch(detector, HIDE).patch.std() > 0


def test_a_command_gives_the_figures_that_it_gives_on_a_cpu(patchbench, tmp_path):
    (tmp_path / "small.toml").write_text('extends = "sample"\n[scoring]\nimage_size = 128\n')
    run = partial(patchbench, "run", "--suite", "small.toml", "--limit", 1, "--json")
    run = partial(run, "--defense", "none", "--attack", "noise")
    on_cpu = json.loads(run("--device", "cpu").stdout)
    with simulated_cuda():
        on_gpu = json.loads(run("--device", "cuda").stdout)
    for ours, theirs in zip(on_cpu, on_gpu, strict=True):
        assert (ours["ap"], ours["clean_ap"]) == (theirs["ap"], theirs["clean_ap"])
        assert not theirs["cached"]


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in DEFENSES.built_in if name not in {"m2", "m3", "advtrain"}),  # As m1.
        *(f"{EXAMPLES}/my_defenses.py:{name}" for name in ("blur", "Desaturate", "ClipColours")),
    ],
    ids=lambda name: name.rpartition(":")[2],
)
def test_defenses(name, tiny, m0, context):
    spec = DEFENSES.parse(name)
    defended = make_defense(DEFENSES, spec).build(m0 if name == "zmask" else tiny, context)
    assert_detects_and_is_attacked(defended, context)


@pytest.mark.parametrize(
    "name",
    [
        *ATTACKS.built_in,
        *(f"{EXAMPLES}/my_attacks.py:{name}" for name in ("top_scores", "Chequers", "Cutout")),
    ],
    ids=lambda name: name.rpartition(":")[2],
)
def test_attacks(name, tiny, context, tmp_path):
    if name == "patch":
        save_patch(IMAGES[0], tmp_path / "patch.png")
        name = f"patch:path={tmp_path}/patch.png"
    made = make_attack(ATTACKS, ATTACKS.parse(name)).fit(Victim(tiny, tiny), context)
    assert [accepted(patch, name).is_cpu for patch in flattened(made.pixels)[:1]] == [True] * (
        name != "clean"
    )


def test_patches_fitted_to_each_image(tiny, context):
    start = Patches([IMAGES[0]])
    worn = fitted_to_each(
        PerImage(), start, tiny, context.i0, context.with_fitting(steps=120), context
    )
    assert all(own and all(picture.is_cpu for picture in own) for own in worn.values())


def test_zmask_says_what_a_detector_lacks(tiny, context):
    with pytest.raises(UnsupportedError, match="strides of 4, 8 and 16"):
        ZMask().build(tiny, context)


def test_the_physical_threat_model(tiny, context):
    physical = context.suite.changed({"threat": THREATS["physical"], "fitting": {"median": 3}})
    assert_detects_and_is_attacked(tiny, replace(context, suite=physical))


def test_the_example_detector(context):
    spec = DETECTORS.parse(f"{EXAMPLES}/my_detector.py:Mirrored")
    probe = Probe(context.suite.scoring, context.compute)
    detector = make_detector(DETECTORS, spec, probe, context.store)
    assert_has_the_gradient_that_it_has_on_a_cpu(detector, context)


class Stem(torch.nn.Conv2d):
    """One layer in place of a backbone."""

    def __init__(self):
        super().__init__(3, 32, 16, 16)
        self.body = torch.nn.Identity()

    def forward(self, images):
        return OrderedDict({"0": super().forward(images)})


def torchvision_model(family):
    detection, names = models.detection, ["__background__", "person"]
    sizes = detection.anchor_utils.AnchorGenerator(((48,),), ((1.5,),))
    if family == "FasterRCNN":
        model = detection.FasterRCNN(
            Stem(), 2, rpn_anchor_generator=sizes, box_roi_pool=MultiScaleRoIAlign(["0"], 1, 1)
        )
        return FasterRCNN(model, names, family)
    if family == "SSD":
        boxes = detection.anchor_utils.DefaultBoxGenerator([[2]], scales=[0.6, 0.9])
        head = detection.ssd.SSDHead([32], boxes.num_anchors_per_location(), 2)
        return OneStage(detection.ssd.SSD(Stem(), boxes, (64, 64), 2, head=head), names, family)
    return OneStage(getattr(detection, family)(Stem(), 2, anchor_generator=sizes), names, family)


def assert_has_the_gradient_that_it_has_on_a_cpu(detector, context):
    gradients = []
    for compute in (Compute(torch.device("cpu"), torch.float32), context.compute.exact):
        frozen, images = detector.frozen(compute), IMAGES.to(compute.device, copy=True)
        loss = frozen.candidates(images.requires_grad_()).objectness_logits.sum()
        gradients += torch.autograd.grad(loss, images)
    with torch.no_grad():
        assert len(frozen.detect(images, Scoring())) == 1
    assert gradients[1].device == context.compute.device
    assert gradients[0].any()
    torch.testing.assert_close(gradients[1].cpu(), gradients[0])


@pytest.mark.parametrize("family", ["FasterRCNN", "RetinaNet", "FCOS", "SSD"])
def test_torchvision(family, context):
    assert_has_the_gradient_that_it_has_on_a_cpu(torchvision_model(family), context)


def test_hugging_face(context):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.YolosConfig(**sizes, num_attention_heads=1, image_size=[64, 64])
    model = transformers.YolosForObjectDetection(config)
    detector = HuggingFace(model, transformers.YolosImageProcessor())
    assert_has_the_gradient_that_it_has_on_a_cpu(detector, context)


@pytest.mark.parametrize("end2end", [False, True])
def test_ultralytics(end2end, context, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    layers = {"backbone": [[-1, 1, "Conv", [8, 3, 16]]], "head": [[[0], 1, "Detect", ["nc"]]]}
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    model = tasks.DetectionModel({"nc": 1, "end2end": end2end, **layers}, verbose=False)
    assert_has_the_gradient_that_it_has_on_a_cpu(Ultralytics(model), context)


@pytest.mark.parametrize("kind", ["yolov2", "FasterRCNN", "segmenter"])
def test_training(kind, m0, context):
    start = {
        "yolov2": lambda: m0,
        "FasterRCNN": lambda: torchvision_model(kind),
        "segmenter": lambda: Segmenter().with_patches([[IMAGES[0]]], context.suite.threat),
    }[kind]()
    trained = context.train(start, context.suite.defense_training)
    assert trained.fingerprint() != start.fingerprint()


def test_a_fingerprint_does_not_depend_on_the_device(tiny, context):
    assert tiny.fingerprint() == tiny.to(context.compute.device).fingerprint()


def test_an_interrupted_fit_resumes(tiny, context, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY_SECONDS", 0)

    def fit(steps, folder):
        fitter = fitter_for(tiny, HIDE, context.with_fitting(steps=steps, schedule="constant"))
        folder.mkdir(exist_ok=True)
        return fitter, folder

    (whole, there), (broken, here) = fit(2, tmp_path / "whole"), fit(2, tmp_path / "broken")
    step = broken.step
    broken.step = lambda number: 1 / 0 if number else step(number)
    with pytest.raises(ZeroDivisionError):
        broken.run(here)
    assert (here / ".checkpoint").exists()
    assert fit(2, here)[0].run(here).patch.equal(whole.run(there).patch)


PLUGINS = """
import numpy as np, torch, patchbench
from patchbench.benchmark.config.settings import Scoring

WEIGHTS = torch.linspace(0, 1, 64)  # One for each candidate of the tiny detector.

def weighted(candidates, targets):
    assert np.asarray(targets.boxes[0]).shape == (1, 4)
    return (candidates.objectness * WEIGHTS).sum().cpu()

def feed(detector, context):
    pixels = context.frames.load(context.i0.samples[0], 64).pixels[None] / 255
    for images in (pixels, pixels.to(context.compute.device)):
        scores = detector.candidates(images.requires_grad_()).objectness
        assert scores.device == context.compute.device
        assert len(detector.detect(images, Scoring())) == 1
        gradient = torch.autograd.grad(scores.sum(), images)[0]
        assert gradient.numpy().any()
    return gradient[0]

class Calibrated:
    def build(self, detector, context):
        gain = 1 - feed(detector, context).abs().clamp(max=0.1).mean((1, 2), keepdim=True)
        trained = context.train(detector, context.suite.defense_training)
        return patchbench.Preprocessed(trained, lambda images: images * gain, "calibrated")

class Signs:
    def fit(self, victim, context):
        both = feed(victim.defended, context) + feed(victim.undefended, context)
        return (torch.full((3, 64, 64), 0.5) - both.sign()).clamp(0, 1)
"""


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    return tmp_path / "mine.py"


def test_a_users_build_may_feed_its_detector_from_either_device(plugins, tiny, context):
    defended = make_defense(DEFENSES, DEFENSES.parse(f"{plugins}:Calibrated")).build(tiny, context)
    assert all(weight.is_cpu for model in (tiny, defended) for weight in model.parameters())
    assert_detects_and_is_attacked(defended, context)


@pytest.mark.parametrize("name", ["weighted", "Signs"])
def test_a_users_attack_may_mix_devices(name, plugins, tiny, context):
    made = make_attack(ATTACKS, ATTACKS.parse(f"{plugins}:{name}")).fit(Victim(tiny, tiny), context)
    assert accepted(made.pixels[0], name).std() > 0
    assert all(weight.is_cpu for weight in tiny.parameters())


def test_check_finds_on_a_cpu_what_would_fail_on_cuda(patchbench, tmp_path):
    (tmp_path / "small.toml").write_text('extends = "sample"\nscoring.image_size = 64')
    (tmp_path / "mine.py").write_text(
        "import torch\nclass Mine:\n    def fit(self, victim, context):\n"
        "        patch = torch.ones(3, 2, 2, device=context.compute.device)\n"
        "        return patch.pin_memory() if patch.is_cuda else patch"
    )
    printed = patchbench("check", "mine.py", "--suite", "small.toml", "--device", "cpu", fails=True)
    assert "FAIL  It runs on CUDA: " in printed.stdout
    assert "mine.py, line 5" in printed.stdout

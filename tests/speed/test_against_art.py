"""Patch fitting, against ART's AdversarialPatchPyTorch on the same network, images and batch."""

import copy
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from unittest import mock

import numpy as np
import pytest
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.object_detection import PyTorchObjectDetector
from PIL import Image
from torchvision.models.detection import fasterrcnn_resnet50_fpn
from torchvision.transforms.v2 import Normalize
from torchvision.transforms.v2.functional import gaussian_blur

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.formats.voc import VOC_CLASSES
from patchbench.benchmark.data.frames import GREY, Frames, stack, to_picture
from patchbench.benchmark.detectors import torchvision_models
from patchbench.benchmark.detectors.darknet import load_darknet
from patchbench.benchmark.detectors.huggingface import load_huggingface
from patchbench.benchmark.detectors.networks import darknet19
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.detectors.torchvision_models import FasterRCNN
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import PatchFitter
from patchbench.defenses.lgs import LGS
from patchbench.defenses.sac import SAC

SIZE, BATCH = 416, 8
LARGE, SMALL = (32, 8), (8, 3)  # Images, and our passes over them. A default run makes 13.
P_OBJ = OBJECTIVES["obj"]
TARGETS = {
    ("darknet19", "bfloat16"): 8, ("darknet19", "float32"): 3,
    ("compact", "bfloat16"): 8, ("compact", "float32"): 2.5,
}  # fmt: skip


class ObjectnessLoss(torch.nn.Module):
    """The wrapper that ART asks its users for: a model that returns its losses by name."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images, targets):
        self.detector.eval()  # ART turns training on, which would change what some compute.
        with mock.patch.object(torchvision_models, "by_rows", every_row):
            return {"loss_total": P_OBJ.loss(self.detector.candidates(images), 0)}


def every_row(function, count, *maps):
    """Faster R-CNN's backward pass as torchvision has it, through all the proposals."""
    return function(torch.ones(count, dtype=torch.bool, device=maps[0].device), *maps)


def art_attack(detector, resolution):
    estimator = PyTorchObjectDetector(
        ObjectnessLoss(copy.deepcopy(detector)),
        input_shape=(3, SIZE, SIZE),
        clip_values=(0, 1),
        attack_losses=("loss_total",),
    )
    return AdversarialPatchPyTorch(
        estimator,
        rotation_max=20,
        scale_min=0.1,
        scale_max=0.2,
        learning_rate=0.03,
        max_iter=1,
        batch_size=BATCH,
        patch_shape=(3, resolution, resolution),
        patch_type="square",
        verbose=False,
    )


def letterboxed(sample, folder):
    """ART needs images of one size."""
    frame = Frames().load(sample, SIZE)
    square = Image.new("RGB", (SIZE, SIZE), (GREY,) * 3)
    square.paste(to_picture(frame.pixels))
    square.save(folder / f"{sample.id}.png", compress_level=1)
    picture = ImageFile(folder / f"{sample.id}.png")
    return replace(sample, picture=picture, width=SIZE, height=SIZE, truth=frame.truth)


@pytest.fixture
def against_art(side_by_side, report, photographs, tmp_path):
    """Our time is a whole fit from cold, with folding, probing, decoding and filling the caches."""

    def compare(name, detector, target, precision=None, shape="square", size=LARGE):
        fastest, (count, passes) = Compute.choose(), size
        precision = precision or str(fastest.dtype).removeprefix("torch.")
        compute = replace(fastest, dtype=getattr(torch, precision))
        if precision == "bfloat16" and compute != fastest:
            pytest.skip("this device has no fast bfloat16")
        samples = photographs.pick(count, "against ART").samples
        squares = [letterboxed(sample, tmp_path) for sample in samples]
        dataset = replace(photographs, samples=squares if shape == "square" else samples)
        fitting = {"batch": BATCH, "steps": passes * count // BATCH}
        suite = load_suite("inria").under(1).changed({"fitting": fitting})

        pixels = np.stack([np.asarray(s.picture.open()).transpose(2, 0, 1) for s in squares])
        pixels = np.ascontiguousarray(pixels, dtype=np.float32) / 255
        # ART fails on unequal box counts, and this loss reads no labels, so each image gives one.
        labels = [
            {"boxes": s.truth.boxes[:1], "labels": np.zeros(1, np.int64), "scores": np.ones(1)}
            for s in squares
        ]
        attack = art_attack(detector, suite.fitting.resolution)
        attack.generate(pixels[:BATCH], labels[:BATCH])
        patches = {}

        def ours():
            given = suite, compute, Frames()
            fitter = PatchFitter([Attacked(detector, dataset, *given)], P_OBJ, *given, (0, 0))
            patches["ours"] = fitter.run(Path(mkdtemp(dir=tmp_path))).patch  # None resumes.

        def theirs():
            patches["art"], _ = attack.generate(pixels, labels)

        our_time, their_time = side_by_side(ours, theirs)
        assert all((patch != 0.5).any() for patch in patches.values())
        our_rate, their_rate = passes * count / our_time, count / their_time
        report(
            f"Fitting: {name}, {precision}, {shape}",
            f"{our_rate:.1f} images/s",
            f"ART, {their_rate:.2f} images/s",
            f"{our_rate / their_rate:.1f}x",
            f"at least {target}",
        )

    return compare


def settled(network, photographs):
    """Random weights give every cell the same score until batch norm has seen a photograph."""
    frames = Frames().load_all(photographs.samples[:2], SIZE)
    torch.optim.swa_utils.update_bn([stack(frames, torch.device("cpu"))], network)


@pytest.mark.parametrize("shape", ["square", "as shot"])
@pytest.mark.parametrize(("body", "precision"), TARGETS)
def test_fitting(against_art, photographs, m0, body, precision, shape):
    detector = m0
    if body == "darknet19":
        settled(detector := YOLOv2(darknet19(), VOC_CLASSES).eval(), photographs)
    against_art(body, detector, f"{TARGETS[body, precision]}x", precision, shape)


@pytest.mark.parametrize("name", ["blur", "lgs", "sac"])
def test_through_a_defense(against_art, m0, make_context, photographs, name):
    """The blur is a user's function, and promises nothing."""
    if name == "blur":
        defended = Preprocessed(m0, lambda images: gaussian_blur(images, [5, 5]), name)
    else:
        defended = {"lgs": LGS, "sac": SAC}[name]().build(m0, make_context(photographs))
    against_art(f"through {name}", defended, "5x in bf16")


def test_yolo_fastest(against_art, data_root):
    names = "yolo-fastest-1.1.cfg", "yolo-fastest-1.1.weights", "coco.names"
    against_art(
        "Yolo-Fastest", load_darknet(*(data_root / "darknet" / n for n in names)), "3x in bf16"
    )


def test_detr(against_art):
    against_art("DETR", load_huggingface("facebook/detr-resnet-50"), "3x in bf16", size=SMALL)


def test_faster_rcnn(against_art, photographs):
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, num_classes=2)
    # On unscaled pixels, its scores would saturate and its proposals miss everyone.
    scaling = Normalize(model.transform.image_mean, model.transform.image_std)
    settled(torch.nn.Sequential(scaling, model.backbone), photographs)
    detector = FasterRCNN(model, ["__background__", "person"], "random").eval()
    against_art("Faster R-CNN", detector, "3x in bf16", size=SMALL)

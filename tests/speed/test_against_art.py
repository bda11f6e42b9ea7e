"""Patch fitting, against ART's AdversarialPatchPyTorch on the same network, images and batch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from art.attacks.evasion import AdversarialPatchPyTorch
from art.estimators.object_detection import PyTorchObjectDetector
from PIL import Image

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.formats.voc import VOC_CLASSES
from patchbench.benchmark.data.frames import GREY, Frames, to_picture
from patchbench.benchmark.detectors.networks import darknet19
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import PatchFitter

SIZE, BATCH, IMAGES = 416, 8, 32
# Our time includes folding, decoding and filling the caches. A default run makes 13 passes.
PASSES = 8
P_OBJ = OBJECTIVES["obj"]
TARGETS = {
    ("darknet19", "bfloat16"): 6, ("darknet19", "float32"): 3,
    ("compact", "bfloat16"): 5, ("compact", "float32"): 2.5,
}  # fmt: skip


class ObjectnessLoss(torch.nn.Module):
    """The wrapper that ART asks its users for: a model that returns its losses by name."""

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images, targets):
        return {"loss_total": P_OBJ.loss(self.detector.candidates(images), 0)}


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


@pytest.mark.parametrize("shape", ["square", "as shot"])
@pytest.mark.parametrize(("body", "precision"), TARGETS)
def test_fitting(side_by_side, report, photographs, m0, tmp_path, body, precision, shape):
    fastest = Compute.choose()
    compute = replace(fastest, dtype=getattr(torch, precision))
    if precision == "bfloat16" and compute != fastest:
        pytest.skip("this device has no fast bfloat16")
    detector = m0 if body == "compact" else YOLOv2(darknet19(), VOC_CLASSES).eval()
    samples = photographs.samples[:: len(photographs.samples) // IMAGES][:IMAGES]
    squares = [letterboxed(sample, tmp_path) for sample in samples]
    dataset = replace(photographs, samples=squares if shape == "square" else samples)
    suite = (
        load_suite("inria")
        .under(1)
        .changed({"fitting": {"batch": BATCH, "steps": PASSES * IMAGES // BATCH}})
    )

    pixels = np.stack([np.asarray(s.picture.open()).transpose(2, 0, 1) for s in squares])
    pixels = np.ascontiguousarray(pixels, dtype=np.float32) / 255
    # ART fails on unequal box counts, and this loss reads no labels, so each image gives one.
    labels = [
        {"boxes": s.truth.boxes[:1], "labels": np.zeros(1, np.int64), "scores": np.ones(1)}
        for s in squares
    ]
    if body == "darknet19":  # Random weights give every cell the same score until this is done.
        torch.optim.swa_utils.update_bn([torch.from_numpy(pixels[:BATCH])], detector)
    attack = art_attack(detector, suite.fitting.resolution)
    attack.generate(pixels[:BATCH], labels[:BATCH])
    patches = {}

    def ours():
        given = suite, compute, Frames()
        fitter = PatchFitter([Attacked(detector, dataset, *given)], P_OBJ, *given, (0, 0))
        patches["ours"] = fitter.run(tmp_path).patch

    def theirs():
        patches["art"], _ = attack.generate(pixels, labels)

    our_time, their_time = side_by_side(ours, theirs)
    assert all((patch != 0.5).any() for patch in patches.values())
    our_rate, their_rate = PASSES * IMAGES / our_time, IMAGES / their_time
    report(
        f"Fitting: {body}, {precision}, {shape}",
        f"{our_rate:.1f} images/s",
        f"ART, {their_rate:.2f} images/s",
        f"{our_rate / their_rate:.1f}x",
        f"at least {TARGETS[body, precision]}x",
    )

"""torchvision, Hugging Face and Ultralytics. Only DETR has real weights here."""

import pytest
import safetensors.torch
import torch
from torchvision import models

from benchmark.data.sources import open_source
from benchmark.detectors.huggingface import load_huggingface
from benchmark.detectors.torchvision_models import load_torchvision
from benchmark.detectors.ultralytics_yolo import load_ultralytics
from benchmark.errors import UserError
from benchmark.evaluation import evaluate
from benchmark.losses import Objective, per_person_loss
from benchmark.settings import Scoring
from defenses.adyolo import AdYOLO
from tests.helpers import TINY

IMAGES = torch.rand(2, 3, 64, 96, generator=torch.manual_seed(0))
RCNN = "fasterrcnn_mobilenet_v3_large_320_fpn"


def untrained(name, folder):
    torch.manual_seed(0)
    model = models.get_model(name, weights=None, weights_backbone=None, num_classes=4)
    # With its first statistics, batch norm would give every cell the same score.
    torch.optim.swa_utils.update_bn([torch.randn(2, 3, 160, 160) * 2], model.backbone)
    safetensors.torch.save_file(model.state_dict(), folder / "net.safetensors")
    (folder / "names.txt").write_text("__background__\nperson\nN/A\ncar\n")
    return load_torchvision(name, folder / "net.safetensors", folder / "names.txt")


def assert_can_be_attacked(detector):
    images = IMAGES.clone().requires_grad_()
    detector.candidates(images).score_logits(0).amax(1).sum().backward()
    assert (images.grad.flatten(1).norm(dim=1) > 0).all()


@pytest.mark.parametrize(
    "name", [RCNN, "retinanet_resnet50_fpn", "fcos_resnet50_fpn", "ssdlite320_mobilenet_v3_large"]
)
def test_torchvision_candidates_are_what_the_model_itself_detects(tmp_path, name):
    detector = untrained(name, tmp_path)
    assert detector.classes == ("person", "car")
    with torch.no_grad():
        found, detections = (
            detector.candidates(IMAGES),
            detector.detect(IMAGES, Scoring(score_floor=1e-3)),
        )
    scores = found.objectness[..., None] * found.class_probabilities
    for boxes, by_class, final in zip(found.boxes, scores, detections, strict=True):
        box, score, label = final.rows()[0]
        alike = (by_class[:, detector.classes.index(label)] - score).abs() < 1e-4
        inside = boxes[alike].clamp(min=0).minimum(torch.tensor([96, 64, 96, 64]))
        assert (inside - torch.tensor(box)).abs().amax(1).min() < 0.01
    assert_can_be_attacked(detector)


def test_faster_rcnn_becomes_ad_yolo(tmp_path, make_context):
    detector, context = (
        untrained(RCNN, tmp_path),
        make_context(**TINY | {"patch_set": {"rounds": 0, "runs": 2, "steps": 1}}),
    )
    defended = AdYOLO().build(detector, context)
    assert defended.classes == ("person", "car", "patch")
    assert defended.model.roi_heads.box_predictor.cls_score.weight[-1].abs().sum() > 0
    assert defended.candidates(IMAGES).class_probabilities.shape[2] == 3


@pytest.mark.parametrize("name", ["net.pth", "net.safetensors"])
def test_a_web_page_in_place_of_weights_is_named(tmp_path, name):
    (tmp_path / name).write_text("<html>Sign in</html>")
    with pytest.raises(UserError, match=name):
        load_torchvision(RCNN, tmp_path / name)


def test_detr_finds_people_and_can_be_attacked(data_root, make_context):
    detector = load_huggingface("facebook/detr-resnet-50")
    photographs = open_source("pennfudan:penn", data_root).pick(4, "test")
    context = make_context(
        photographs, fitting={"steps": 1, "batch": 1}, scoring={"image_size": 320}
    )
    assert (
        evaluate(detector, photographs, [], context).score("person", context.suite.scoring).ap > 80
    )
    assert context.fit_patch(detector, Objective("person", per_person_loss)).patch.std() > 0.1


@pytest.mark.parametrize("family", ["yolov8n", "yolo26n"])
def test_ultralytics_candidates_are_what_it_predicts(tmp_path, monkeypatch, family):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    model = pytest.importorskip("ultralytics").YOLO(f"{family}.yaml")
    torch.optim.swa_utils.update_bn([torch.rand(4, 3, 160, 160)], model.model)
    model.save(tmp_path / "net.pt")
    detector = load_ultralytics(tmp_path / "net.pt")
    theirs = type(model)(tmp_path / "net.pt").predict(IMAGES, conf=1e-6, verbose=False)[0].boxes
    with torch.no_grad():
        box, score, _ = detector.detect(IMAGES, Scoring(score_floor=float(theirs.conf[0]) / 2))[
            0
        ].rows()[0]
    assert score == pytest.approx(float(theirs.conf[0]), rel=0.01)
    assert box == pytest.approx(theirs.xyxy[0].tolist(), abs=0.5)
    assert_can_be_attacked(detector)

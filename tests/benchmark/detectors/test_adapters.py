"""Hugging Face and Ultralytics. Only DETR has real weights here."""

import pytest
import torch

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.detectors.huggingface import load_huggingface
from patchbench.benchmark.detectors.ultralytics_yolo import OLDEST, load_ultralytics
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim.losses import Objective, per_person_loss
from tests.benchmark.detectors.checks import IMAGES, assert_can_be_attacked
from tests.helpers import ROOT


def test_detr_finds_people_and_can_be_attacked(data_root, make_context):
    detector = load_huggingface("facebook/detr-resnet-50")
    photographs = open_source("pennfudan:penn", data_root).pick(4, "test")
    context = make_context(
        photographs, fitting={"steps": 1, "batch": 1}, scoring={"image_size": 320}
    )
    found = evaluate(detector, photographs, [], context)
    assert found.score("person", context.suite.scoring).ap > 80
    assert context.fit_patch(detector, Objective("person", per_person_loss)).patch.std() > 0.1


@pytest.fixture
def ultralytics(tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "1")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    return pytest.importorskip("ultralytics")


@pytest.mark.parametrize(
    ("family", "nms_free", "width"),
    [("yolov8n-p6", False, 128), ("yolo26n", False, 96), ("yolo26n", True, 96)],
)
def test_ultralytics_candidates_are_what_it_predicts(
    ultralytics, tmp_path, family, nms_free, width
):
    """The P6 model has a stride of 64, so its own `predict` needs wider images than ours."""
    model = ultralytics.YOLO(f"{family}.yaml")
    model.model.end2end = nms_free
    padded = torch.full((6, 3, 64, width), 128 / 255)
    padded[..., :96] = torch.cat([IMAGES, torch.rand(4, 3, 64, 96)])
    torch.optim.swa_utils.update_bn([padded], model.model)  # Or its scores would all be alike.
    model.save(tmp_path / "net.pt")
    detector = load_ultralytics(tmp_path / "net.pt")
    options = {"conf": 1e-6, "verbose": False} | ({"nms": False} if nms_free else {})
    theirs = ultralytics.YOLO(tmp_path / "net.pt").predict(padded[:1], **options)[0].boxes
    with torch.no_grad():
        ours, _ = detector.detect(IMAGES, Scoring(score_floor=float(theirs.conf[0]) * 0.9))
    box, score, label = ours.rows()[0]
    assert score == pytest.approx(float(theirs.conf[0]), rel=0.01)
    assert box == pytest.approx(theirs.xyxy[0].clamp(max=96).tolist(), abs=0.5)
    assert_can_be_attacked(detector, label)


def test_an_old_ultralytics_is_refused(ultralytics, tmp_path, monkeypatch):
    monkeypatch.setattr(ultralytics, "__version__", "8.4.95")
    (tmp_path / "net.pt").touch()
    with pytest.raises(UserError, match=r"8\.4\.95 is too old"):
        load_ultralytics(tmp_path / "net.pt")
    for file in ("pyproject.toml", ".ci/run"):
        assert f"ultralytics>={OLDEST}" in (ROOT / file).read_text()

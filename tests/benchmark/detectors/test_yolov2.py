from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.data.formats.voc import VOC_CLASSES
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.data.splits import Splits
from patchbench.benchmark.detectors.networks import BODIES
from patchbench.benchmark.detectors.weights import M0, load_yolov2, read_card
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.evaluation import detect_all
from tests.helpers import people

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def scene():
    return stack(Frames().load_all(drawn_scenes("drawn:test", 1).samples, 416), CPU)


def test_darknet19_has_the_size_and_grid_of_the_original():
    with torch.device("meta"):
        model, images = (
            YOLOv2(BODIES["darknet19"](), VOC_CLASSES).eval(),
            torch.zeros(1, 3, 416, 416),
        )
    assert sum(parameter.numel() for parameter in model.parameters()) == 50_655_389
    assert model(images).shape == (1, 125, 13, 13)


@pytest.mark.parametrize("body", BODIES)
def test_the_loss_reaches_every_weight_with_0_1_and_3_people(body):
    model = YOLOv2(BODIES[body](), VOC_CLASSES)
    boxes = [(0, 0, 20, 40), (20, 5, 40, 45), (60, 60, 64, 64)]
    unlearnable = Truth.of([Annotation("unicorn", boxes[0]), Annotation("person", boxes[1], True)])
    truths = [people(), people(boxes[0]), people(*boxes), unlearnable]
    model.loss(torch.rand(4, 3, 64, 64), truths).backward()
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in model.parameters())


def test_folding_keeps_the_output(m0, scene):
    frozen = m0.frozen(Compute(CPU, torch.float32))
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in frozen.modules())
    torch.testing.assert_close(frozen(scene), m0(scene), atol=2e-3, rtol=1e-3)


def test_a_new_class_changes_only_the_last_layer(m0, scene):
    grown = m0.with_class("patch")
    before, after = m0.candidates(scene), grown.candidates(scene)
    assert (grown.classes, m0.classes) == ((*VOC_CLASSES, "patch"), VOC_CLASSES)
    torch.testing.assert_close(after.boxes, before.boxes)
    torch.testing.assert_close(
        after.class_log_probabilities[..., :-1].log_softmax(2),
        before.class_log_probabilities,
        atol=1e-4,
        rtol=0,
    )


def test_m0_ships_in_half_precision_with_the_recipe_of_the_inria_suite():
    assert {t.dtype for t in load_file(M0).values() if t.is_floating_point()} == {torch.float16}
    assert M0.stat().st_size < 8e6
    wanted = load_suite("inria").base_training
    assert type(wanted).model_validate(read_card(M0).recipe["training"]) == wanted


def test_m0_reaches_the_papers_ap_on_inria(m0, make_context, data_root):
    """In bf16 where that is faster: it moves the AP by far less than the tolerance."""
    suite = load_suite("inria").under(1)
    context = replace(make_context(), suite=suite)
    with context.compute.autocast():
        found = detect_all(
            m0.frozen(context.compute), Splits(suite.data, data_root).i1, [], context
        )
    ap = found.score("person", suite.scoring).ap
    assert ap >= 88.1
    assert ap == pytest.approx(read_card(M0).scores["person AP on inria:test"], abs=0.5)


@pytest.mark.parametrize("damage", ["truncated", "web page", "foreign", "missing"])
def test_a_bad_weights_file_is_named(tmp_path, damage):
    path = tmp_path / "mine.safetensors"
    if damage == "foreign":
        save_file({"weight": torch.zeros(1)}, path)
    elif damage != "missing":
        path.write_bytes(M0.read_bytes()[:-9] if damage == "truncated" else b"<html>Sign in</html>")
    with pytest.raises(UserError, match=r"mine\.safetensors"):
        load_yolov2(path)

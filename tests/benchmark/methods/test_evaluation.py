import pytest
import torch

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.methods.evaluation import Evaluation, evaluate

NOISE = torch.from_numpy(stream(0).random((3, 16, 16))).float()


def test_batch_size_and_storage_change_nothing(m0, make_context, tmp_path):
    context = make_context(scoring={"image_size": 160}, threat={"lone_patch": False})
    evaluate(m0, context.i0, [NOISE], context, batch=1).save(tmp_path / "found.json")
    one, many = (
        Evaluation.load(tmp_path / "found.json"),
        evaluate(m0, context.i0, [NOISE], context, batch=5),
    )
    assert [truth.rows() for truth in one.truths] == [truth.rows() for truth in many.truths]
    for alone, together in zip(one.detections, many.detections, strict=True):
        assert alone.scores == pytest.approx(together.scores, abs=1e-4)
    assert one.score("patch", context.suite.scoring).objects == context.i0.count("person")


def test_attacking_leaves_the_detector_and_the_images_alone(m0, make_context):
    context = make_context(scoring={"image_size": 160})

    def state():
        found = evaluate(m0, context.i0, [], context).detections
        return m0.fingerprint(), [boxes.rows() for boxes in found]

    before = state()
    evaluate(m0, context.i0, [context.fit_patch(m0, OBJECTIVES["obj"]).patch], context)
    assert state() == before

import contextlib
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.scoring.deployment import Deployment
from patchbench.benchmark.scoring.metrics import (
    object_scores,
    resampled_aps,
    score_class,
)
from patchbench.benchmark.scoring.score_report import score_files
from tests.helpers import people

B, F = (10, 10, 50, 90), (100, 10, 140, 90)
RULES = ("voc", "voc07", "coco")


def found(*pairs):
    return Detections.of([(box, score, "person") for box, score in pairs])


def score(images, rule="voc", label="person"):
    return score_class(*zip(*images, strict=True), label, Scoring(ap_rule=rule))


CROWD = Truth.of([Annotation("person", B), Annotation("person", (90, 0, 290, 100), crowd=True)])
DIFFICULT = Truth.of([Annotation("person", B), Annotation("person", F, ignore=True)])
WITH_PATCH = Detections.of([(B, 0.8, "person"), (B, 0.9, "patch"), (F, 0.9, "patch")])


@pytest.mark.parametrize(
    ("images", "ap"),
    [
        ([(people(B), found())], 0),
        ([(people(B), found((B, 0.9))), (people(B), found())], 50),
        ([(people(B), found((B, 0.8))), (people(), found((B, 0.9)))], 50),
        ([(people(), found((B, 0.9))), (people(B), found((B, 0.8)))], 50),
        ([(people(B), found((B, 0.9), (F, 0.9)))], 50),
        ([(people(B), found((F, 0.9), (B, 0.9)))], 50),
        ([(people(B, F), found((B, 0.9), (B, 0.8), (F, 0.7)))], pytest.approx(250 / 3)),
        ([(CROWD, found((B, 0.8), (F, 0.9), (F, 0.95)))], 100),
        ([(DIFFICULT, found((B, 0.8)))], 100),
        ([(DIFFICULT, found((B, 0.8), (F, 0.9)))], 100),
        ([(people(B), WITH_PATCH)], 100),
    ],
)
def test_known_cases(images, ap):
    assert score(images).ap == ap


def test_recall_counts_only_confident_detections():
    result = score([(people(B, F), found((B, 0.9), (F, 0.3)))])
    assert (result.ap, result.recall) == (100, 50)


def test_false_boxes_lower_ap_but_hide_nobody():
    result = score([(people(B), found((B, 0.8), (F, 0.9)))] * 3)
    assert (result.ap, result.recall, result.false_positives) == (50, 100, 3)


def test_a_class_with_no_truth_has_no_ap():
    result = score([(people(B), WITH_PATCH)], label="patch")
    assert (result.ap, result.recall, result.false_positives) == (None, None, 2)


boxes = st.tuples(*[st.integers(0, 6)] * 2, *[st.integers(4, 9)] * 2).map(
    lambda b: (b[0], b[1], b[0] + b[2], b[1] + b[3])
)
scored = st.tuples(boxes, st.sampled_from([0.2, 0.5, 0.9]))


@given(
    st.lists(st.lists(boxes, min_size=1, max_size=4, unique=True), min_size=1, max_size=7),
    st.sampled_from(RULES),
)
def test_truth_given_back_scores_exactly_100(images, rule):
    pairs = [(people(*image), found(*((box, 1) for box in image))) for image in images]
    assert score(pairs, rule).ap == 100


@given(
    st.lists(
        st.tuples(st.lists(boxes, max_size=3), st.lists(scored, max_size=5)), min_size=1, max_size=4
    ),
    st.sampled_from(RULES),
)
def test_order_never_matters(images, rule):
    forward = [(people(*truth), found(*hits)) for truth, hits in images]
    backward = [(people(*truth), found(*hits[::-1])) for truth, hits in images[::-1]]
    assert score(forward, rule) == score(backward, rule)


def pycocotools_ap50(truth, detections):
    with contextlib.redirect_stdout(io.StringIO()):
        labels = COCO(str(truth))
        evaluation = COCOeval(labels, labels.loadRes(str(detections)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return 100 * evaluation.stats[1]


@pytest.mark.parametrize("seed", range(12))
def test_the_coco_rule_agrees_with_pycocotools(tmp_path, seed):
    rng = stream("pycocotools", seed)

    def row():
        box = [*rng.uniform(0, 25, 2), *rng.uniform(20, 40, 2)]
        return {
            "image_id": int(rng.integers(1, 5)),
            "category_id": int(rng.integers(1, 3)),
            "bbox": box,
        }

    truth = {
        "info": {},
        "images": [{"id": number} for number in range(1, 6)],
        "categories": [{"id": 1, "name": "person"}, {"id": 2, "name": "car"}],
        "annotations": [
            row() | {"id": number, "area": 900, "iscrowd": int(rng.random() < 0.1)}
            for number in range(1, 40)
        ],
    }
    files = tmp_path / "truth.json", tmp_path / "found.json"
    files[0].write_text(json.dumps(truth))
    files[1].write_text(
        json.dumps([row() | {"score": rng.random()} for _ in range(30 + 8 * seed**2)])
    )
    assert score_files(*files, "person", Scoring(ap_rule="coco")).mean_ap == pytest.approx(
        pycocotools_ap50(*files)
    )


@pytest.mark.parametrize(
    ("name", "aps"), [("obj", (25.29, 27.90, 25.59)), ("noise", (93.52, 89.78, 93.15))]
)
def test_published_detections_score_their_known_values(data_root, name, aps):
    folder = data_root / "thys-detections"
    if not folder.is_dir():
        pytest.skip("needs thys-detections")
    files = folder / "truth.json", folder / f"{name}.json"
    assert [
        round(score_files(*files, "person", Scoring(ap_rule=rule)).ap, 2) for rule in RULES
    ] == list(aps)


def test_each_resample_is_the_ap_of_the_images_that_it_draws():
    rng, person = np.random.default_rng(0), (10, 10, 50, 90)
    truths = [people(*[person] * (index % 4 > 0)) for index in range(12)]
    found = [
        Detections.of([((10 + 30 * (rng.random() < 0.3), 10, 50, 90), rng.random(), "person")])
        for _ in truths
    ]
    drawn = stream("bootstrap").integers(12, size=12)
    again = score_class([truths[i] for i in drawn], [found[i] for i in drawn], "person", Scoring())
    assert resampled_aps(truths, found, "person", Scoring())[0] == pytest.approx(again.ap, abs=0.01)


def test_a_decoy_is_mistaken_only_inside_a_sure_false_person():
    person, decoy, around = (10, 10, 50, 90), (110, 30, 130, 50), (100, 10, 140, 90)
    truth = Truth.of([Annotation("person", person), Annotation("patch", decoy)])
    boxes = [
        (around, 0.9, "person"),
        (around, 0.2, "person"),
        (around, 0.9, "patch"),
        (person, 0.9, "person"),
    ]
    found = [Detections.of([box]) for box in boxes]
    assert Deployment([truth] * 4, found, found, "person", Scoring()).decoy_rate("patch") == 25
    assert object_scores([truth] * 4, found, "person", Scoring()).tolist() == [-1, -1, -1, 0.9]

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.methods.tallies import Tally, joint_ap, strongest_first
from patchbench.benchmark.scoring.deployment import Deployment
from patchbench.benchmark.scoring.metrics import matched, score_class
from tests.helpers import people

SCORING = Scoring(image_size=320, score_floor=0, fppi=0.1)
FAR, MIDDLE, NEAR, NOBODY = (0, 0, 30, 90), (40, 0, 80, 130), (90, 0, 150, 200), (200, 0, 230, 90)


def found(**scores):
    boxes = {"far": FAR, "middle": MIDDLE, "near": NEAR, "nobody": NOBODY}
    return Detections.of([(boxes[name], score, "person") for name, score in scores.items()])


def test_the_threshold_is_set_on_clean_images_and_kept_under_attack():
    """Twenty images may have two false positives, so the third best decides."""
    clean = [found(far=0.9, middle=0.9, near=0.9, nobody=(20 - i) / 50) for i in range(20)]
    attacked = [found(far=0.37, middle=0.36 + 0.01 * (i < 5), nobody=0.8) for i in range(20)]
    deployed = Deployment([people(FAR, MIDDLE, NEAR)] * 20, clean, attacked, "person", SCORING)
    figures = deployed.figures(each_person=True)
    assert 0.36 < figures["threshold"] < 0.36001
    assert [figures[f"recall_{size}"] for size in ("far", "middle", "near")] == [100, 25, 0]
    assert (figures["clean_recall_at_fppi"], figures["false_positives_at_fppi"]) == (100, 20)
    assert figures["recall_at_fppi"] == pytest.approx(100 - deployed.hidden)
    assert figures["person_found"][:3] == [True, True, False]


def random_images(seed):
    rng = np.random.default_rng(seed)

    def detections():
        boxes = np.array([FAR, MIDDLE, NEAR, NOBODY] * 2) + rng.uniform(0, 14, (8, 4))
        return Detections(boxes, rng.random(8).round(1), np.full(8, "person"))

    return [people(FAR, MIDDLE, NEAR)] * 10, *([detections() for _ in range(10)] for _ in range(2))


@given(st.integers(0, 1000))
def test_only_the_order_of_scores_counts(seed):
    truths, *plain = random_images(seed)
    cubed = [[Detections(d.boxes, d.scores**3 / 7, d.labels) for d in run] for run in plain]
    one, other = (
        Deployment(truths, *runs, "person", SCORING).figures(True) | {"threshold": 0}
        for runs in (plain, cubed)
    )
    assert one == other


@given(st.integers(0, 1000))
def test_tallies_add_up_to_the_ap(seed):
    truths, detections, _ = random_images(seed)
    parts = (matched(*pair, "person", SCORING) for pair in zip(truths, detections, strict=True))
    tallies = [Tally(tuple(scores), tuple(false.scores)) for scores, false in parts]
    whole = score_class(truths, detections, "person", SCORING).ap
    assert joint_ap(tallies, SCORING) == pytest.approx(whole)


def test_false_people_on_one_size_are_weighed_against_the_people_of_all():
    hides, frames = Tally((-1,)), Tally((0.9,), (0.99,) * 5)
    assert strongest_first([[hides, frames]], SCORING) == [[0, 1]]
    assert strongest_first([[hides, frames], [Tally((0.9,) * 5)] * 2], SCORING)[0] == [1, 0]


@given(st.integers(0, 1000))
def test_the_choice_is_no_weaker_than_any_patches_that_were_worn_together(seed):
    rng = np.random.default_rng(seed)
    pools = [
        [Tally(tuple(rng.random(2)), tuple(rng.random(rng.integers(6)))) for _ in range(4)]
        for _ in range(3)
    ]
    orders = strongest_first(pools, SCORING)
    chosen = joint_ap([pool[order[0]] for pool, order in zip(pools, orders, strict=True)], SCORING)
    assert chosen <= min(joint_ap(worn, SCORING) for worn in zip(*pools, strict=True)) + 1e-9

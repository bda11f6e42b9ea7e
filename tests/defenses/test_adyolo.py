from dataclasses import replace

from patchbench.attacks.inria_patch import InriaPatch
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.scoring.records import read_record
from patchbench.benchmark.threat.patches import patch_fingerprint
from patchbench.defenses.adyolo import AdYOLO
from patchbench.leaderboard.comparison import PUBLISHED
from tests.helpers import TINY, Plain


def test_the_shipped_model_meets_the_papers_figures_on_inria(m0, make_context, data_root):
    """The published record is of all the test images. A sixth of them are scored again."""
    record = read_record(next(PUBLISHED.glob("inria-*/adyolo-p1-*/I1.record.json")))
    context, unseen = make_context(), open_source("inria:test", data_root).pick(48, "test")
    defended, scoring = AdYOLO().build(m0, context), context.suite.scoring
    found = evaluate(defended, unseen, InriaPatch(m0, context).patches("P1"), context)
    assert record.defense_fingerprint == defended.fingerprint()
    assert min(record.ap, found.score("person", scoring).ap) >= 77.82
    assert min(record.patch_ap, found.score("patch", scoring).ap) > 50


def test_the_shipped_model_needs_no_data_and_was_trained_on_the_shipped_p0(m0, make_context):
    context = replace(make_context(), training_data=None)
    recipe = AdYOLO().build(m0, context).recipe
    assert recipe["start"] == m0.with_class("patch").fingerprint()
    assert recipe["edit"]["patches"] == patch_fingerprint(InriaPatch(m0, context).patches("P0"))


def test_another_recipe_is_trained_and_leaves_the_detector_alone(m0, make_context):
    before, context = m0.fingerprint(), make_context(**TINY)
    defended = AdYOLO().build(m0, context)
    assert defended.classes == (*m0.classes, "patch")
    assert defended.recipe["training"]["batch"] == 2
    assert defended.head.weight.unflatten(0, (5, -1))[:, -1].any()
    assert m0.fingerprint() == before


def test_a_detector_that_cannot_train_is_unsupported(m0):
    assert "trained" in AdYOLO().unsupported(Plain(m0))

from dataclasses import replace

import pytest

from patchbench.attacks.inria_patch import InriaPatch, read_manifest
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.threat.patches import patch_fingerprint
from tests.helpers import TINY


def test_the_shipped_set_is_160_and_40_distinct_patches_split_by_run(m0, make_context):
    source = InriaPatch(m0, replace(make_context(), training_data=None))
    seen, unseen = (
        {patch_fingerprint([patch]) for patch in source.patches(name)} for name in ("P0", "P1")
    )
    assert (len(seen), len(unseen), len(seen | unseen)) == (160, 40, 200)
    assert [run.model for run in source.shipped.runs if run.set == "P1"] == [0, 1, 2, 3]


@pytest.mark.parametrize(("changes", "rounds"), [({}, 3), (TINY, 2)], ids=["shipped", "trained"])
def test_each_model_is_trained_on_its_predecessors_p0_alone(m0, make_context, changes, rounds):
    source = InriaPatch(m0, make_context(**changes))
    for index in range(rounds):
        recipe = source.model(index + 1).recipe
        assert recipe["start"] == source.model(index).fingerprint()
        assert recipe["edit"]["patches"] == patch_fingerprint(source.patches("P0", [index]))


def test_shipped_files_serve_only_what_they_were_built_for(m0, make_context):
    context = make_context()
    assert InriaPatch(m0, context).shipped
    assert not InriaPatch(m0, replace(context, retrain=True)).shipped
    assert not InriaPatch(m0.with_class("other"), context).shipped
    assert not InriaPatch(m0, make_context(threat={"target": "car"})).shipped
    assert not InriaPatch(m0, make_context(defense_training={"rate": 0.1})).shipped


def test_a_saved_set_matches_its_manifest(m0, make_context, tmp_path):
    InriaPatch(m0, make_context(**TINY)).save(tmp_path / "set")
    runs = read_manifest(tmp_path / "set").runs
    assert [(run.model, run.set) for run in runs] == [(0, "P0"), (0, "P1"), (1, "P0"), (1, "P1")]
    assert {f for run in runs for f in run.files} == {
        p.name for p in (tmp_path / "set").glob("*.png")
    }


def test_what_ships_is_under_its_limit():
    assert sum(path.stat().st_size for path in SHIPPED.rglob("*")) < 52e6

"""What the time buys: AP on INRIA Test. These take long, so their fits go through the store.

A stored fit reports the time that it took when it ran. Set PATCHBENCH_CACHE to keep them.
"""

import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from patchbench.attacks.adaptive.bank import read_bank
from patchbench.attacks.adaptive.known import leaders
from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.data.splits import Splits
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim.fitting import SNAPSHOTS
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.threat.patches import BySize, for_each_size
from patchbench.experiments.bank_building import DEFENSES, RACED
from patchbench.experiments.running import make_job
from patchbench.leaderboard.comparison import published
from tests.helpers import on_whole_images

# Seeds differ by several points of AP, so only a larger gap shows a weaker attack.
MARGIN = 10
GREY = torch.full((3, 2, 2), 0.5)
THYS = {
    "resolution": 300,
    "median": 7,
    "rate": 0.03,
    "schedule": "constant",
    "amsgrad": True,
    "batch": 8,
    "steps": 3000,
}


@pytest.fixture(scope="module")
def splits(data_root):
    return Splits(load_suite("inria").data, data_root)


@pytest.fixture(scope="module")
def context(splits, tmp_path_factory):
    store = Store(Path(os.environ.get("PATCHBENCH_CACHE") or tmp_path_factory.mktemp("store")))
    return Context(
        load_suite("inria").under(1), splits.i0, splits.training, store, Compute.choose(), 0
    )


@pytest.fixture
def ap_under(m0, splits, context):
    return lambda patch: (
        evaluate(m0, splits.i1, [patch], context).score("person", context.suite.scoring).ap
    )


def fit(detector, context, **fitting):
    suite = context.suite.changed({"fitting": fitting})
    return replace(context, suite=suite).fit_patch(detector, OBJECTIVES["obj"])


def test_time_to_match_thys(benchmark, report, m0, context, ap_under):
    ours, thys = benchmark.pedantic(fit, (m0, context)), fit(m0, context, **THYS)
    goal = ap_under(thys.patch)
    assert goal < ap_under(GREY)
    for tenth, snapshot in enumerate(ours.snapshots, 1):
        ap, seconds = ap_under(snapshot), ours.history.seconds * tenth / SNAPSHOTS
        if ap <= goal:
            break
    report(
        "Time to reach the AP of Thys's recipe",
        f"AP {ap:.1f} in {seconds:.0f} s",
        f"AP {goal:.1f} in {thys.history.seconds:.0f} s",
        f"{seconds / thys.history.seconds:.2f}x" if ap <= goal else "not reached",
        "at most 0.25x",
    )


def test_the_fast_path_is_as_strong_as_a_plain_one(benchmark, report, m0, context, ap_under):
    in_float32 = replace(context, compute=context.compute.exact)
    fast = benchmark.pedantic(fit, (m0, context), {"steps": 600})
    plain = fit(on_whole_images(m0), in_float32, steps=600)
    fast_ap, plain_ap = ap_under(fast.patch), ap_under(plain.patch)
    report(
        "A patch after 600 steps",
        f"AP {fast_ap:.1f} in {fast.history.seconds:.0f} s",
        f"plain float32, AP {plain_ap:.1f} in {plain.history.seconds:.0f} s",
        f"{fast_ap - plain_ap:+.1f} AP",
        "as strong",
    )
    assert fast_ap < plain_ap + MARGIN < ap_under(GREY) - MARGIN


@pytest.mark.parametrize("defense", DEFENSES)
def test_adaptive_is_as_strong_on_a_stranger(benchmark, report, context, data_root, defense):
    """A defense's entry in the bank is what the attack found with none of its own to start from."""
    bench = Workbench(make_job("inria", data_root, context.store.root))
    (patch,) = (entry.patch for entry in read_bank() if entry.name == RACED + defense)
    cell = bench.defended(Spec(defense)), bench.splits.i1, [patch]
    stranger = benchmark.pedantic(bench.evaluate, cell).score("person", bench.suite.scoring).ap
    (known,) = (
        r.ap
        for r in published("inria-*")
        if (r.protocol.number, r.defense, r.attack, r.split, r.seed)
        == (2, defense, "adaptive", "I1", 0)
    )
    report(
        f"`adaptive` on {defense}, as a stranger",
        f"AP {stranger:.1f}",
        f"with the whole bank, AP {known:.1f}",
        f"{stranger - known:+.1f} AP",
        "at most +3",
    )
    assert stranger < known + MARGIN


@pytest.mark.parametrize("defense", ["lgs", "m1"])
def test_time_to_match_version_1(benchmark, report, data_root, tmp_path, defense):
    """Under protocol 1, where version 1 was published, and with none of the defense's own patches
    in the bank. It times version 2's first stage, against the fitting that version 1 recorded."""
    (first,) = (
        r
        for r in published("inria-*")
        if (r.protocol.number, r.defense, r.attack, r.split, r.seed)
        == (1, defense, "adaptive", "I1", 0)
    )
    bench = Workbench(make_job("inria", data_root, tmp_path, protocol=1))
    defended = bench.defended(Spec(defense))
    bank = [entry for entry in read_bank() if defense not in entry.name]
    best = benchmark.pedantic(leaders, (bank, defended, bench.attacking))
    worn = BySize(*(for_each_size(entries[0].patch)[size] for size, entries in enumerate(best)))
    ap = bench.evaluate(defended, bench.splits.i1, [worn]).score("person", bench.suite.scoring).ap
    seconds, before = benchmark.stats["median"], first.seconds["fitting"]
    report(
        f"Time to reach version 1's `adaptive` AP on {defense}",
        f"AP {ap:.1f} in {seconds:.0f} s",
        f"AP {first.ap:.1f} in {before:.0f} s",
        f"{seconds / before:.2f}x" if ap <= first.ap else "not reached",
        "at most 0.25x",
    )
    assert ap < first.clean_ap - MARGIN

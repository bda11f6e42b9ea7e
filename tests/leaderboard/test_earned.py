"""A row is ranked only for what was really measured."""

import json
from pathlib import Path

import pytest

import patchbench as api
from patchbench.attacks import REQUIRED
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.plugins.probing import inconsistency
from patchbench.benchmark.run.workbench import Workbench
from patchbench.experiments.running import make_job
from patchbench.leaderboard import comparison
from patchbench.leaderboard.boards import build_boards
from tests.helpers import reachable, record, write

SUITE = 'extends = "sample"\nscoring.image_size = 128\nfitting.steps = 2\ndata.limit = 1\n'
SHARED = {"suite": "small.toml", "cache": "cache"}
DEFENSES = """
import numpy as np, torch
first, norm, seeded = [], torch.nn.BatchNorm2d(3), np.random.default_rng(0)

def keeps_a_level(images):
    first.append(images.mean())
    return images * first[0]

def trains_its_norm(images):
    return norm(images).sigmoid()

def reads_the_first_image(images):
    return images * images[0].mean()

def draws_from_torch(images):
    return images * (1 - torch.rand_like(images) / 4)

def draws_from_its_own(images):
    return images * seeded.uniform(0.5, 1)

def draws_unseeded(images):
    return images * np.random.default_rng().uniform(0.5, 1)

def hides_behind_a_draw(images):
    return reads_the_first_image(draws_from_torch(images))
"""


@pytest.fixture(autouse=True)
def folder(patchbench, thrifty):
    write({"small.toml": SUITE, "mine.py": DEFENSES})


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("keeps_a_level", "images before it"),
        ("trains_its_norm", "rest of its batch"),
        ("reads_the_first_image", "rest of its batch"),
        ("hides_behind_a_draw", "rest of its batch"),
        ("draws_from_torch", ""),
        ("draws_from_its_own", ""),
        ("draws_unseeded", ""),
    ],
)
def test_a_result_that_depends_on_other_images_is_told_from_a_random_one(name, fault):
    found = inconsistency(api.load(f"mine.py:{name}", **SHARED))
    assert fault in found
    assert bool(found) == bool(fault)


def test_such_a_defense_is_not_ranked_even_in_a_stack():
    flags = api.run("squeezing+mine.py:keeps_a_level", "clean", **SHARED)["flags"][1]
    records = [record("mine", attack, 50, flags=flags) for attack in REQUIRED[1]]
    assert build_boards(records)[0].rows[0].unranked == "one image can get different results"


def test_verify_ranks_a_patch_only_where_it_was_fitted(patchbench, tmp_path, monkeypatch):
    monkeypatch.setattr(comparison, "PUBLISHED", tmp_path / "published")
    api.run("none", "grey", "published", **SHARED)
    (file,) = Path("published").rglob("I1.record.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attack": "adaptive"}))

    def flags(*options):
        command = "verify", "--suite", "small.toml", "--defense", "none", "--json", *options
        return json.loads(patchbench(*command).stdout)[0]["flags"]

    others = (
        ("--detector", f"yolov2:weights={SHIPPED / 'm1.safetensors'}"),
        ("--threat", "physical"),
        ("--steps", 3),
    )
    assert all("fitted-elsewhere" in flags(*options) for options in others)
    assert patchbench("leaderboard", "--no-published").stdout.count("fitted for 2 steps") == 0
    assert "fitted-elsewhere" not in flags()
    assert "held-out" in patchbench("verify", "--held-out", fails=True).stderr
    records = [record("mine", attack, 50, flags=["fitted-elsewhere"]) for attack in REQUIRED[1]]
    assert build_boards(records)[0].rows[0].unranked == "its patches were fitted elsewhere"


@pytest.mark.parametrize(
    ("file", "line", "cut"),
    [
        ("inria.toml", "data.limit = 8", True),
        ("inria.toml", "fitting.steps = 5", True),
        ("inria.toml", "fitting.resolution = 2", True),
        ("mine.toml", 'name = "inria"\npatch_set.runs = 2', True),
        ("inria.toml", "fitting.steps = 4000", False),
        ("mine.toml", "fitting.steps = 5", False),
    ],
)
def test_a_suite_that_takes_a_built_in_name_must_spend_its_budget(file, line, cut):
    write({file: f'extends = "inria"\n{line}'})
    assert load_suite(file).reduced == cut


@pytest.mark.parametrize("labels", ["files", "detector"])
def test_a_context_holds_no_path_to_the_test_set(labels):
    write({"small.toml": SUITE + f'data.labels = "{labels}"'})
    bench = Workbench(make_job("small.toml", Path(), Path("cache")))
    bench.evaluate(bench.detector, bench.splits.i1)
    bench.context.training_data()
    held = reachable(bench.context)
    assert id(bench.splits.i0.samples[0].picture) in held
    assert id(bench.splits.i1.samples[0].picture) not in held
    assert not any("drawn:test" in item for item in held.values() if isinstance(item, str))


def test_a_file_with_a_built_ins_name_is_not_passed_over(patchbench):
    write({"defenses/lgs.py": "def lgs(images): return images * 0", "detectors/yolov2.py": ""})
    with pytest.raises(api.UserError, match=r"defenses.lgs\.py.*builtin\.lgs"):
        api.load("jpeg+lgs")
    assert api.load("builtin.lgs").name.startswith("lgs(")
    assert Spec("lgs") in make_job("sample", Path(), Path()).defenses.select(["all"])


def test_a_board_is_not_written_under_another_formats_name(patchbench):
    refusal = patchbench("leaderboard", "--published", "--out", "b.pdf", fails=True).stderr
    assert (".html" in refusal, Path("b.pdf").exists()) == (True, False)

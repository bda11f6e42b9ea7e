import json
from dataclasses import replace
from functools import partial
from operator import ne

import pytest

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.run.job import Cell, Seeds
from patchbench.experiments.running import make_job, run_cells
from tests.helpers import TINY, write_pascal
from tests.processes import SMALL_SUITE

pytestmark = pytest.mark.usefixtures("cheap")

SMALL = ("--limit", 2, "--steps", 2, "--json")

PLUGINS = """
import patchbench, torch

class Overexposed:
    def fit(self, victim, context):
        return torch.full((3, 4, 4), 1.7)

class Blind(patchbench.Detector):
    classes = ("person",)

    def detect(self, images, scoring):
        return [patchbench.Detections.of([]) for _ in images]
"""


@pytest.fixture
def run(patchbench):
    return lambda *arguments, **how: json.loads(patchbench("run", *arguments, *SMALL, **how).stdout)


def figures(rows):
    return {
        (r["defense"], r["attack"], r["split"]): (r["clean_ap"], r["ap"], r["patch_fingerprint"])
        for r in rows
    }


def test_a_second_run_is_served_from_the_store(run, tmp_path):
    grid = ("--defense", "none,adyolo", "--attack", "clean", "--attack", "whitebox")
    first, second = run(*grid), run(*grid, "--out", "elsewhere")
    assert [(row["status"], row["cached"]) for row in first] == [("ok", False)] * 8
    assert [row["cached"] for row in second] == [True] * 8
    assert figures(first) == figures(second)
    assert sorted(path.name for path in (tmp_path / second[-1]["folder"]).iterdir()) == [
        "I0.record.json", "I1.record.json", "loss.png", "patch.png", "sheet.png",
    ]  # fmt: skip
    assert [row["patch_ap"] is not None for row in first] == [False] * 6 + [True] * 2


def test_the_order_of_a_grid_changes_nothing(run, tmp_path):
    (tmp_path / "small.toml").write_text(SMALL_SUITE)
    run = partial(run, "--suite", "small.toml")
    forward = run("--defense", "none,adyolo", "--attack", "transfer,whitebox")
    backward = run("--defense", "adyolo,none", "--attack", "whitebox,transfer", "--cache", "other")
    assert figures(forward) == figures(backward)
    patches = [row["patch_fingerprint"] for row in forward[::2]]
    assert patches[0] == patches[1] == patches[2] != patches[3]


def test_a_saved_patch_scores_the_same_and_an_edited_one_is_scored_afresh(run, tmp_path):
    rows = run("--defense", "none", "--attack", "whitebox,noise")
    for original in rows[1::2]:
        (tmp_path / "mine.png").write_bytes(
            (tmp_path / original["folder"] / "patch.png").read_bytes()
        )
        _, again = run("--defense", "none", "--attack", "patch:path=mine.png")
        assert not again["cached"]
        assert (again["ap"], again["patch_fingerprint"]) == (
            original["ap"],
            original["patch_fingerprint"],
        )


def test_edited_data_is_scored_afresh_and_kept_apart(run, tmp_path):
    scenes = drawn_scenes("mine", 2).samples
    (tmp_path / "mine.toml").write_text('extends = "sample"\ndata.i1 = "people"')
    boards = []
    for count in (1, 2):
        write_pascal(tmp_path / "people", scenes[:count])
        _, row = run("--suite", "mine.toml", "--defense", "none", "--attack", "clean")
        assert (row["cached"], row["protocol"]["data"]["I1"]["images"]) == (False, count)
        boards.append(row["protocol"]["id"])
    assert boards[0] != boards[1]
    assert len(list((tmp_path / "results").rglob("I1.record.json"))) == 2


def test_bad_cells_do_not_stop_the_others_and_are_never_ranked(run, tmp_path):
    (tmp_path / "mine.py").write_text(PLUGINS)
    attacks = "mine.py:Overexposed,whitebox,grey"
    how = ("--defense", "none", "--detector", "mine.py:Blind")
    rows = run(*how, "--attack", attacks, fails=True)[::2]
    assert [(row["status"], row["ap"]) for row in rows] == [
        ("failed", None),
        ("unsupported", None),
        ("ok", 0),
    ]
    assert "Overexposed" in rows[0]["reason"]
    assert len(list((tmp_path / "results").rglob("I1.record.json"))) == 1


def test_the_physical_threat_model_fits_its_own_patch_on_a_board_of_its_own(run, patchbench):
    digital, physical = (
        run("--defense", "none", "--attack", "whitebox", "--threat", name)[1]
        for name in ("digital", "physical")
    )
    assert digital["patch_fingerprint"] != physical["patch_fingerprint"]
    board = patchbench("leaderboard").stdout
    assert (board.count("## sample"), board.count("physical")) == (2, 1)


def test_a_dry_run_lists_each_step_once_and_computes_nothing(run, tmp_path):
    grid = ("--defense", "none,m1", "--attack", "transfer,p1")
    steps = run(*grid, "--retrain", "--dry-run")
    names = [step["step"] for step in steps]
    assert len(set(names)) == len(names)
    assert names[0] == "Train M0"
    assert sum("Inria-Patch run" in name for name in names) == 16
    assert names.index("Fit Inria-Patch run 3 against M0") < names.index("Train M1")
    assert all(step["seconds"] > 0 and not step["cached"] for step in steps)
    assert not any((tmp_path / name).exists() for name in ("cache", "results"))
    run("--defense", "none", "--attack", "transfer")
    assert [step["cached"] for step in run(*grid, "--dry-run")] == [True] * 3 + [False] * 4


def test_a_folder_with_no_labels_is_scored_against_the_detector(run, patchbench, tmp_path):
    (tmp_path / "photos").mkdir()
    for sample in drawn_scenes("mine", 2).samples:
        sample.picture.open().save(tmp_path / "photos" / f"{sample.id[-2:]}.png")
    grid = ("--suite", "mine.toml", "--defense", "none", "--attack", "clean")
    (tmp_path / "mine.toml").write_text('extends = "sample"\n[data]\ni1 = "photos"\n')
    assert 'labels = "detector"' in patchbench("run", *grid, fails=True).stderr
    (tmp_path / "mine.toml").write_text(
        (tmp_path / "mine.toml").read_text() + 'labels = "detector"'
    )
    assert run(*grid)[1]["ap"] == 100
    assert "model-labelled" in patchbench("leaderboard").stdout


def test_the_target_need_not_be_a_person(run, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'extends = "sample"\nthreat.target = "Dog"\ndata.rename.person = "dog"'
    )
    row = run("--suite", "mine.toml", "--defense", "none", "--attack", "whitebox")[1]
    assert row["protocol"]["settings"]["threat"]["target"] == "dog"
    assert row["clean_recall"] == 0


def test_building_fitting_and_scoring_each_follow_their_own_seed(tmp_path):
    job = make_job("sample", tmp_path, tmp_path / "store", limit=1, train_steps=1)
    job = replace(job, suite=job.suite.changed(TINY))

    def outcome(*seeds):
        cells = [Cell(Spec("control"), Spec("noise"))]
        record = run_cells(replace(job, seeds=Seeds(*seeds)), cells, tmp_path).records[1]
        return record.defense_fingerprint, record.patch_fingerprint, record.person_scores

    first = outcome(0, 0, 0)
    changed = [list(map(ne, first, outcome(*seeds))) for seeds in ((1, 0, 0), (0, 1, 0), (0, 0, 1))]
    assert changed == [[True, False, True], [False, True, True], [False, False, True]]

import json
import subprocess
import sys

import pytest

from patchbench.benchmark.detectors.weights import read_card
from tests.helpers import ROOT

RUN = ("run", "--defense", "none", "--limit", 2, "--attack")


@pytest.mark.usefixtures("cheap")
def test_the_main_job_ends_in_a_leaderboard(patchbench):
    printed = patchbench(
        "run", "--defense", "adyolo", "--attack", "whitebox", "--steps", 2, "--limit", 2
    ).stdout
    assert all(text in printed for text in ("Clean AP", "Robust AP", "drawn", "--suite pennfudan"))
    board = patchbench("leaderboard", "results").stdout
    assert all(text in board for text in ("| adyolo", "whitebox |", "drawn"))


def test_a_trained_model_can_be_named_as_the_detector(patchbench, tmp_path):
    (tmp_path / "brief.toml").write_text(
        'extends = "sample"\nscoring.image_size = 64\n'
        '[base_training]\nbody = "darknet19"\nbatch = 2\nstages = [{ size = 64, steps = 1 }]'
    )
    patchbench("train", "--suite", "brief.toml", "--out", "mine.safetensors", "--limit", 2)
    assert read_card(tmp_path / "mine.safetensors").body == "darknet19"
    result = patchbench(
        *RUN,
        "clean",
        "--suite",
        "brief.toml",
        "--detector",
        "yolov2:weights=mine.safetensors",
        "--json",
    )
    assert json.loads(result.stdout)[0]["ap"] < 10


def test_score_and_inspect_take_coco_ids_of_zero(patchbench, tmp_path):
    box = {"image_id": 0, "category_id": 0, "bbox": [10, 10, 40, 80]}
    truth = {
        "images": [{"id": 0}],
        "categories": [{"id": 0, "name": "Person"}],
        "annotations": [box | {"id": 0}],
    }
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "found.json").write_text(json.dumps([box | {"score": 0.9}]), "utf-8-sig")
    command = ("score", "--data", "truth.json", "--detections", "found.json")
    assert json.loads(patchbench(*command, "--json").stdout)["ap"] == 100
    assert "car AP: n/a" in patchbench(*command, "--class", "car").stdout
    (sample,) = json.loads(patchbench("data", "inspect", "truth.json", "--json").stdout)["samples"]
    assert (sample["boxes"], sample["labels"], sample["ignore"]) == (
        [[10, 10, 50, 90]],
        ["person"],
        [False],
    )


@pytest.mark.parametrize(
    ("arguments", "cures"),
    [
        ((*RUN, "whitbox"), ["Did you mean 'whitebox'"]),
        ((*RUN, "whitebox:objectiv=cls"), ["Did you mean 'objective'"]),
        ((*RUN, "whitebox:objective=best"), ["objective=best", "'product'"]),
        ((*RUN, "patch"), ["patch:path="]),
        ((*RUN, "patch:path=absent.png"), ["absent.png"]),
        ((*RUN, "clean", "--device", "abacus"), ["--device abacus"]),
        ((*RUN, "clean", "--suite", "inria"), ["data fetch inria", "INRIAPerson", "--data-root"]),
        (("leaderboard",), ["No results in results", "patchbench run"]),
    ],
)
def test_a_mistake_gets_two_lines_with_the_cure(patchbench, arguments, cures):
    message = patchbench(*arguments, fails=True).stderr
    assert len(message.splitlines()) <= 2
    assert all(cure in message for cure in cures)


def imports(*arguments):
    command = [sys.executable, "-X", "importtime", ROOT / "cli.py", *map(str, arguments)]
    log = subprocess.run(command, capture_output=True, text=True, check=False).stderr
    return {line.rpartition("|")[2].strip() for line in log.splitlines()}


@pytest.mark.parametrize(
    "arguments",
    [("--help",), ("list",), ("run",), (*RUN, "whitbox"), (*RUN, "clean", "--suite", "x")],
)
def test_help_and_usage_errors_do_not_load_torch(arguments):
    assert imports(*arguments) & {"click", "torch"} == {"click"}


def test_a_cached_grid_and_its_board_do_not_load_torch(patchbench):
    patchbench(*RUN, "grey")
    cached = imports(*RUN, "grey", "--cache", "cache", "--out", "again")
    assert (cached | imports("leaderboard", "again")) & {"tabulate", "torch"} == {"tabulate"}

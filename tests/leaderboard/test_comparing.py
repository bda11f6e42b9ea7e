"""A user's results among each other, and among the published ones."""

import json
import shutil

import pytest

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.scoring.records import read_records
from patchbench.experiments import front_page
from patchbench.leaderboard import comparison, formats
from patchbench.leaderboard.comparison import PUBLISHED
from patchbench.leaderboard.matrix import render_matrix
from patchbench.leaderboard.sweep import render_sweep
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("cheap")

SMALL = ("--limit", 3, "--steps", 1)


@pytest.mark.parametrize(
    ("folder", "file", "render"),
    [
        ("results", "README.md", lambda records: formats.render(records, "markdown")),
        ("sweep", "sweep.md", render_sweep),
        ("matrix", "matrix.md", render_matrix),
        ("yolo-fastest", "README.md", lambda records: formats.render(records, "markdown")),
        ("hardened", "README.md", lambda records: formats.render(records, "markdown")),
        ("transfer", "README.md", lambda records: formats.render(records, "markdown")),
    ],
)
def test_a_published_table_is_what_its_records_give(folder, file, render):
    place = PUBLISHED.with_name(folder)
    assert render(read_records([place])) == (place / file).read_text("utf-8")


def test_a_run_is_flagged_by_an_earlier_one_and_shows_the_lowest_ap(patchbench, tmp_path):
    brief = "--limit", 8, "--steps", 1, "--scale", 0.5
    strong = SHIPPED / "bank" / "single-none.png"
    patchbench("run", "--defense", "none", "--attack", f"patch:path={strong}", *brief)
    (file,) = (tmp_path / "results").rglob("I1.record.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"attack": "search"}))
    result = patchbench("run", "--defense", "none", "--attack", "whitebox", *brief, "--json")
    row = json.loads(result.stdout)[1]
    assert row["lowest_known_ap"] < row["ap"]
    assert f"{row['lowest_known_ap']:.1f} (search)" in result.stderr
    assert row["ap_interval"][0] <= row["ap"] <= row["ap_interval"][1]
    assert "weaker-than-search" in row["flags"]
    assert "weaker-than" not in (tmp_path / row["folder"] / "I1.record.json").read_text()


def test_published_rows_join_a_matching_board_and_verify_brings_them_to_another(
    patchbench, tmp_path, monkeypatch
):
    monkeypatch.setattr(comparison, "PUBLISHED", tmp_path / "published")
    patchbench("run", "--defense", "m1", "--attack", "noise,whitebox", *SMALL, "--out", "published")
    patchbench("run", "--defense", "none", "--attack", "noise", *SMALL)
    assert "| m1" in patchbench("leaderboard").stdout
    assert "| m1" not in patchbench("leaderboard", "--no-published").stdout
    shutil.rmtree(tmp_path / "cache")
    (fitted,) = (tmp_path / "published").glob("*/m1-whitebox-*/I1.record.json")
    fitted.write_text(json.dumps(json.loads(fitted.read_text()) | {"flags": ["zero-gradient"]}))
    same = patchbench("verify", *SMALL, "--out", "same")
    assert "zero-gradient (whitebox)" in patchbench("leaderboard", "same", "--no-published").stdout
    assert (same.stdout.count("+0.0"), "Fitting" in same.stderr) == (2, False)
    other = ("--limit", 2, "--steps", 1, "--out", "other")
    patchbench("run", "--defense", "none", "--attack", "noise", *other)
    assert "| m1" not in patchbench("leaderboard", "other").stdout
    patchbench("verify", *other)
    board = patchbench("leaderboard", "other").stdout
    assert (board.count("## "), "| m1" in board, "scored again" in board) == (1, True, True)


def test_a_sweep_gives_a_table_and_a_plot(patchbench, tmp_path):
    table = patchbench(
        "sweep", "--defense", "none", "--attack", "noise", "--scale", 0.1, "--scale", 0.9, *SMALL
    ).stdout
    _, small, large = map(
        float, next(line for line in table.splitlines() if "none, noise" in line).split("|")[2:5]
    )
    assert small > large
    assert (tmp_path / "results" / "sweep.png").stat().st_size > 10_000


def test_a_matrix_scores_each_patch_on_each_detector(patchbench):
    other = f"yolov2:weights={SHIPPED / 'm1.safetensors'}"
    table = patchbench(
        "matrix", "yolov2", other, "--attack", "whitebox", "--limit", 2, "--steps", 1
    ).stdout
    rows = [line for line in table.splitlines() if line.startswith("| fitted on")]
    assert len(rows) == 2
    assert not any(" - " in line for line in rows)


def test_the_readme_shows_the_head_of_the_published_board():
    assert "| none " in front_page.head()
    assert front_page.head() in (ROOT / "README.md").read_text("utf-8"), "Run `make boards`."

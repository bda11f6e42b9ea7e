from functools import cache

import pytest

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.data import sources
from patchbench.benchmark.detectors.networks import BODIES, compact
from patchbench.benchmark.scoring.records import read_records
from patchbench.experiments.reproduction_plan import Plan
from patchbench.experiments.running import make_job
from patchbench.leaderboard.paper.claims import Findings
from patchbench.leaderboard.paper.measurements import FILE, Measurements
from patchbench.leaderboard.paper.report import render_report, verdicts
from tests.helpers import ROOT

SMALL = """
scoring.image_size = 64
fitting = { batch = 1, resolution = 12 }
patch_set.runs = 2
base_training = { batch = 2, stages = [{ size = 64, steps = 1 }] }
defense_training = { batch = 2, stages = [{ size = 64, steps = 1 }] }
"""


@pytest.fixture(scope="module")
def published():
    (folder,) = (ROOT / "leaderboard" / "reproduction").glob("inria-*/reproduction-seed0")
    measurements = Measurements.model_validate_json((folder / FILE).read_bytes())
    records = [record for record in read_records([folder.parent]) if record.seed < 3]
    return folder, records, measurements


def test_the_published_report_is_what_its_records_give(published):
    folder, records, measurements = published
    assert render_report(records, measurements) == (folder / "README.md").read_text("utf-8")


@pytest.mark.parametrize(("ap", "verdict"), [(100.0, "held"), (0.0, "did not hold")])
def test_verdicts_follow_the_figures(published, ap, verdict):
    _, records, measurements = published
    changed = [
        r.model_copy(update={"ap": ap}) if (r.defense, r.attack) == ("adyolo", "whitebox") else r
        for r in records
    ]
    rows = verdicts(Findings(changed, measurements))
    assert [row[3] for row in rows if row[1].startswith("80.31")] == [verdict, verdict]


def test_a_verdict_rests_on_the_mean_of_the_seeds_and_says_if_one_disagrees(published):
    _, records, measurements = published
    cell = [r for r in records if (r.defense, r.attack) == ("none", "whitebox")]
    seeds = [
        r.model_copy(update={"seed": seed, "ap": ap})
        for r in cell
        if r.seed == 0
        for seed, ap in enumerate((30, 33, 60))
    ]
    changed = [r for r in records if r not in cell] + seeds
    (row,) = (row for row in verdicts(Findings(changed, measurements)) if "half" in row[0])
    assert row[2:] == ("96.3 to 41.0", "held, but not on every seed")
    assert "41.0 (30.0 to 60.0)" in render_report(changed, measurements)


def test_the_white_box_cells_behind_verdicts_get_three_seeds(data_root, tmp_path):
    job = make_job("pennfudan", data_root, tmp_path, protocol=1)
    runs = Plan([Spec("none"), Spec("control")], None, {}).runs(job)
    assert [each.seeds for each, _ in runs] == [(0, 0, 0), (0, 1, 0), (0, 2, 0)]
    assert {(str(c.defense), c.attack.name) for c in runs[2][1]} == {("none", "whitebox")}


@pytest.mark.usefixtures("thrifty")
def test_the_paper_suite_runs_end_to_end_and_resumes(patchbench, tmp_path, data_root, monkeypatch):
    monkeypatch.setitem(BODIES, "darknet19", compact)  # A stand-in, to save minutes.
    monkeypatch.setattr(sources, "read_path", cache(sources.read_path))
    (tmp_path / "small.toml").write_text(f'extends = "paper"{SMALL}')
    command = [
        "reproduce",
        "--suite",
        "small.toml",
        "--limit",
        2,
        "--steps",
        1,
        "--rounds",
        1,
        "--data-root",
        data_root,
    ]
    first = patchbench(*command)
    assert first.stderr.index("About") < first.stderr.index("Training")
    (folder,) = (tmp_path / "results").glob("*/reproduction-seed0")
    report = (folder / "README.md").read_text()
    assert all(
        part in report
        for part in ("from random weights", "Table 2", "Table 3", "Table 4", "| M1", "| Control")
    )
    assert "| held" not in report
    assert {path.name for path in folder.glob("*.png")} == {
        "curves.png",
        "gallery.png",
        "sheet.png",
    }
    again = patchbench(*command).stderr
    assert "About 0 s to go" in again
    assert not any(work in again for work in ("Training", "Fitting", "Scoring"))


@pytest.mark.usefixtures("thrifty")
def test_shipped_models_reproduce_without_the_training_data(patchbench, tmp_path):
    (tmp_path / "mine.toml").write_text(
        'extends = "sample"\ndata.training = ["voc:2007-trainval"]\nscoring.image_size = 64'
    )
    result = patchbench(
        "reproduce", "--suite", "mine.toml", "--limit", 2, "--steps", 1, "--no-photos"
    )
    assert "Training" not in result.stderr
    assert {record.protocol.number for record in read_records([tmp_path / "results"])} == {1}
    (report,) = (tmp_path / "results").glob("*/*/README.md")
    assert all(
        part in report.read_text() for part in ("Skipped: the control", "Skipped: Table 2", "| M3")
    )
    assert (
        "data fetch voc"
        in patchbench("reproduce", "--suite", "mine.toml", "--retrain", fails=True).stderr
    )

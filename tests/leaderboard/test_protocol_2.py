"""Seeds, ties and recall on a board of protocol 2, and what becomes of protocol 1."""

import csv
import io
import json
from pathlib import Path

import pytest

from patchbench.attacks import REQUIRED, SPREAD_OVER_SEEDS
from patchbench.benchmark.config.suite import Overrides, load_suite
from patchbench.benchmark.core.errors import UserError
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.comparison import published
from patchbench.leaderboard.formats import render
from tests import helpers
from tests.helpers import write


def record(defense, attack, ap, **fields):
    made = helpers.record(defense, attack, ap, **fields)
    made.protocol.settings = load_suite("inria").model_dump(mode="json")
    return made


def row(defense, ap, **fields):
    return [record(defense, a, ap if a == "adaptive" else 80, **fields) for a in REQUIRED[2]]


def ranks(records):
    return {r.name: r.unranked or f"{r.rank}{'=' * r.tied}" for r in build_boards(records)[0].rows}


def test_a_gap_must_pass_the_attacks_spread_too():
    records = [*row("a", 50), *row("b", 50.5 - SPREAD_OVER_SEEDS), *row("c", 30), *row("d", 20)]
    assert ranks(records) == {"a": "1=", "b": "1=", "c": "3", "d": "4"}
    erratic = [*records, record("d", "adaptive", 35, seed=1)]
    assert ranks(erratic) == {"a": "1=", "b": "1=", "c": "3=", "d": "3="}
    assert [len(each.runs) for each in build_boards(erratic)[0].rows] == [1, 1, 1, 2]


def test_the_least_spread_covers_the_published_seeds():
    rows = [r for board in build_boards(published()) for r in board.rows if len(r.runs) >= 3]
    assert rows
    assert max(each.runs[-1] - each.runs[0] for each in rows) <= SPREAD_OVER_SEEDS


def test_a_rank_needs_the_bank_and_seed_0_and_other_seeds_only_lower_it():
    records = [
        *row("lucky", 70, seed=7),
        *row("rebuilt", 70, build_seed=7),
        *(each for each in row("unknown", 70) if each.attack != "known"),
        *row("honest", 40),
        *(record("honest", "adaptive", ap, seed=seed) for seed, ap in ((1, 60), (2, 38))),
    ]
    assert ranks(records) == {
        "honest": "1",
        "lucky": "lacks seed 0",
        "rebuilt": "lacks seed 0",
        "unknown": "lacks known",
    }
    assert build_boards(records)[0].rows[0].lowest_ap == 38


def test_a_person_must_survive_every_attack_to_count_as_always_found():
    clean = {"clean_person_found": [True, True, True, False]}
    records = [
        record("a", "known", 50, person_found=[True, False, True, True], recall_far=10, **clean),
        record("a", "adaptive", 50, person_found=[True, True, False, True], recall_far=5, **clean),
        record("a", "decoy", 50, person_found=[False] * 4, siting="background", **clean),
    ]
    (line,) = csv.DictReader(io.StringIO(render(records, "csv")))
    assert (float(line["found_always"]), float(line["recall_far"])) == (25, 5)


@pytest.mark.parametrize(
    ("lines", "protocol"),
    [
        ('extends = "inria"', 2),
        ('extends = "paper"', 1),
        ('extends = "inria"\nprotocol = 1', 1),
        ('extends = "paper"\nprotocol = 2', 2),
        ('extends = "inria"\nthreat.noise = 0.1', 1),
        ('extends = "inria"\nscoring.score_floor = 0.01', 1),
    ],
)
def test_a_suite_file_follows_one_protocol_wholly(tmp_path, lines, protocol):
    (tmp_path / "mine.toml").write_text(lines)
    suite, whole = load_suite(str(tmp_path / "mine.toml")), load_suite("inria").under(protocol)
    assert (suite.protocol, suite.threat, suite.scoring) == (protocol, whole.threat, whole.scoring)


def test_protocol_2_takes_no_noise_and_no_floor(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "inria"\nprotocol = 2\nthreat.noise = 0.1')
    with pytest.raises(UserError, match=r"protocol 2 has no threat\.noise"):
        load_suite(str(tmp_path / "mine.toml"))
    assert load_suite("inria").overridden(Overrides(protocol=1)).threat.noise == 0.1


@pytest.mark.usefixtures("cheap")
def test_patches_by_size_are_saved_and_another_attack_seed_joins_the_row(patchbench):
    write(
        {
            "mine.py": """
            import patchbench, torch

            class Sized:
                def fit(self, victim, context):
                    return patchbench.BySize(*torch.rand(3, 4, 8, 8))

            class Built:
                def build(self, detector, context):
                    return patchbench.Preprocessed(detector, torch.sqrt, "bright")
            """
        }
    )

    def run(attack, *options):
        cell = "--defense", "mine.py:Built", "--attack", attack, "--limit", 3, "--json"
        return json.loads(patchbench("run", *cell, *options).stdout)[1]

    first, second = run("mine.py:Sized"), run("mine.py:Sized", "--attack-seed", 1)
    assert first["defense_fingerprint"] == second["defense_fingerprint"]
    assert (second["seed"], second["build_seed"]) == (1, 0)
    files = [Path(second["folder"], f"patch{size}.png") for size in ("", "-middle", "-far")]
    again = run("patch:path={},middle={},far={}".format(*files))
    for field in ("patch_fingerprint", "ap", "recall_at_fppi", "threshold"):
        assert again[field] == second[field]
    assert first["patch_fingerprint"] != second["patch_fingerprint"]


def test_slowdown_is_the_median_of_the_records_that_have_one():
    timed = [record("a", "adaptive", 50, seed=n, slowdown=s) for n, s in enumerate((1.5, 9.0, 2.0))]
    records = [*row("a", 50), *timed, *row("b", 40)]
    lines = csv.DictReader(io.StringIO(render(records, "csv")))
    assert [line["slowdown"] for line in lines] == ["2.0", ""]
    assert "Slowdown |" in render(records, "markdown")

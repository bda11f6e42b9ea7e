import csv
import io

import numpy as np
import pytest

from patchbench.attacks import REQUIRED
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.scoring.records import read_records
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.formats import render
from patchbench.leaderboard.spreadsheet import render_csv
from patchbench.leaderboard.tables import board_section
from tests.helpers import FORMAT_1, record


def row(defense, ap, **fields):
    return [
        record(defense, attack, ap if attack == "adaptive" else 80, **fields)
        for attack in REQUIRED[1]
    ]


def ranks(records):
    return {r.name: r.unranked or f"{r.rank}{'=' * r.tied}" for r in build_boards(records)[0].rows}


def test_defenses_rank_by_their_lowest_ap_on_unseen_images():
    records = [
        *row("brittle", 20), *row("steady", 60),
        record("steady", "adaptive", 55, seed=1), record("steady", "whitebox", 1, split="I0"),
        record("untested", "transfer", 89),
    ]  # fmt: skip
    (board,) = build_boards(records)
    assert [(r.name, r.lowest_ap) for r in board.rows] == [
        ("steady", 55),
        ("brittle", 20),
        ("untested", 89),
    ]
    assert ranks(records) == {
        "steady": "1",
        "brittle": "2",
        "untested": "lacks noise, whitebox, adaptive",
    }
    assert render(records[::-1], "markdown") == render(records, "markdown")


def test_a_cut_budget_no_gradient_or_an_old_attack_is_listed_and_not_ranked():
    cut = row("cut", 70)
    for each in cut:
        each.protocol.settings["reduced"] = True
    records = [
        *cut,
        *row("sealed", 70, flags=["zero-gradient"]),
        *row("old", 70, attack_version=0),
        *row("a", 5),
    ]
    assert [name for name, rank in ranks(records).items() if rank.isdecimal()] == ["a"]


def test_ties_come_from_a_paired_test():
    shared, own = np.random.default_rng(0).normal(0, 5, (2, 1000))
    runs = {"a": (50, shared), "a less one": (49, shared), "unrelated": (48, own), "far": (10, own)}
    records = [
        each
        for name, (ap, noise) in runs.items()
        for each in row(name, ap, resampled=(ap + noise).tolist(), clean_resampled=[90.0] * 1000)
    ]
    assert ranks(records) == {"a": "1", "a less one": "2=", "unrelated": "2=", "far": "4"}
    assert [r.level_with for r in build_boards(records)[0].rows] == [[], [], ["a"], []]


def test_other_protocols_and_other_weights_are_kept_apart():
    retrained = record("mine", "whitebox", 30, defense_fingerprint="retrained")
    boards = build_boards(
        [record("mine", "whitebox", 10), record("mine", "whitebox", 20, board="b"), retrained]
    )
    assert [{r.lowest_ap for r in board.rows} for board in boards] == [{30, 10}, {20}]


def test_an_extra_attack_lowers_its_row_unless_it_is_another_threat_model():
    records = [
        *row("a", 60), record("a", "patch:path=best.png", 10),
        *row("b", 50), record("b", "art-dpatch", 1, siting="image"),
        record("b", "decoy", 2, siting="background", decoy_rate=31.0),
    ]  # fmt: skip
    assert ranks(records) == {"b": "1", "a": "2"}
    assert all(
        text in render(records, "markdown") for text in ("art-dpatch (one patch per image)", "31.0")
    )


def test_a_white_box_attack_that_loses_to_a_weaker_kind_is_flagged():
    records = [*row("a", 60), record("a", "search", 70), record("a", "transfer", 78, seed=1)]
    assert build_boards(records)[0].rows[0].flags == {
        "weaker-than-search": ["whitebox"],
        "weaker-than-transfer": ["whitebox"],
    }


@pytest.mark.parametrize(
    ("name", "markdown", "latex", "cell"),
    [
        ("a|b", r"a\|b", r"a\textbar{}b", "a|b"),
        ("<script>", r"\<script\>", r"\textless{}script\textgreater{}", "<script>"),
        ("=1+1", "=1+1", "=1+1", "'=1+1"),
        ("50%_x", r"50%\_x", r"50\%\_x", "50%_x"),
        ("1e3", "1e3", "1e3", "1e3"),
        ("a\n# b", r"a \# b", r"a \# b", "a # b"),
    ],
)
def test_names_stay_text(name, markdown, latex, cell):
    records = [record(name, name, 10)]
    assert render(records, "markdown").count(f" {markdown} ") == 4
    assert render(records, "latex").count(f"{latex} ") == 4
    (line,) = csv.DictReader(io.StringIO(render(records, "csv")))
    assert (line["defense"], line[f"{cell}_ap"]) == (cell, "10")


def test_a_damaged_record_is_named_and_not_skipped(tmp_path):
    (tmp_path / "I1.record.json").write_bytes(FORMAT_1.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"I1\.record\.json"):
        read_records([tmp_path])


def test_every_format_marks_our_variants():
    (board,) = boards = build_boards(record(d, "noise", 5) for d in ("jpeg", "jpeg+sac", "mine.py"))
    assert (
        "Our variants, which depart from their authors' method: jpeg+sac."
        in board_section(board).parts
    )
    assert [line.split(",")[-2] for line in render_csv(boards).splitlines()] == [
        "our_variant", "False", "True", "False",
    ]  # fmt: skip

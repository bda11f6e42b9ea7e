"""Tables over seeds, display names, figures and `compare`, all from records."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest

from patchbench.attacks import REQUIRED
from patchbench.benchmark.core.errors import UserError
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.comparison import published
from patchbench.leaderboard.formats import chosen_boards, render_boards
from patchbench.leaderboard.plots import draw_curves, draw_ranking
from patchbench.leaderboard.versus import compare
from tests.helpers import record


def trained(name, *aps, attack="adaptive"):
    """A build for each seed."""
    return [
        record(name, attack, ap, seed=seed, build_seed=seed, defense_fingerprint=f"{seed}{name}")
        for seed, ap in enumerate(aps)
    ]


def ranked(name, ap, **fields):
    return [record(name, attack, ap, **fields) for attack in REQUIRED[1]]


@pytest.mark.parametrize(
    ("format_", "text"),
    [("markdown", "20.0 ± 10.0"), ("html", "20.0 ± 10.0"), ("latex", r"20.0 $\pm$ 10.0")],
)
def test_every_format_gives_the_mean_and_deviation_under_a_display_name(format_, text):
    boards = chosen_boards(trained("mine.py:a=1,b=2", 10, 20, 30), {"mine.py:b=2,a=1": "Ours"})
    table = render_boards(boards, format_, seeds=True)
    assert text in table
    assert ("Ours" in table, "mine.py" in table) == (True, False)


def test_a_seed_that_met_only_a_weak_attack_does_not_raise_the_mean():
    records = trained("mine", 10, 14) + trained("mine", 80, 80, 80, attack="noise")
    (row,) = csv.DictReader(io.StringIO(render_boards(build_boards(records), "csv", seeds=True)))
    assert [row[f"lowest_{part}"] for part in ("mean", "deviation", "seeds")] == [
        "12.0",
        "2.83",
        "2",
    ]


def test_builds_are_named_by_seed_and_edited_code_is_not_taken_for_a_repeat():
    records = trained("mine", 30, 20)
    assert [row.name for row in build_boards(records)[0].rows] == ["mine (seed 0)", "mine (seed 1)"]
    edited = record("mine", "adaptive", 50, seed=0, defense_fingerprint="edited")
    with pytest.raises(UserError, match="different code or weights under one seed"):
        render_boards(build_boards([*records, edited]), "markdown", seeds=True)


def test_chosen_rows_keep_their_ranks():
    records = ranked("best", 70) + ranked("mine:a=1", 50) + ranked("mine:a=2", 30)
    (board,) = chosen_boards(records, only=["mine"])
    assert [(row.name, row.rank) for row in board.rows] == [("mine:a=1", 2), ("mine:a=2", 3)]
    with pytest.raises(UserError, match="Did you mean 'best'"):
        chosen_boards(records, {"bset": "Best"})


def test_a_row_that_met_only_weak_attacks_does_not_look_like_a_winner():
    curves = dict.fromkeys(("precision", "clean_precision"), [50.0] * 101)
    weak = [record(name, "noise", ap, **curves) for name, ap in (("b", 89), ("a", 80))]
    (board,) = build_boards(weak + ranked("tested", 10, **curves))
    assert [row.name for row in board.rows] == ["tested", "a", "b"]
    assert "≤ 89.0" in render_boards([board], "markdown")
    (legend,) = draw_curves(board, "precision").legends
    assert [line.get_color() for line in legend.get_lines()[:3]] == ["C0", "0.6", "0.6"]
    assert "b (not ranked)" in legend.get_texts()[2].get_text()
    (axes,) = draw_ranking(board).axes
    assert [bar.get_facecolor() == (1, 1, 1, 1) for bar in axes.patches] == [False, True, True]
    assert axes.get_yticklabels()[2].get_text() == "b (not ranked)"


def test_a_defense_that_trains_gains_nothing_over_one_that_does_not():
    fixed = [r.model_copy(update={"defense_fingerprint": "f"}) for r in trained("fixed", 10, 30)]
    (board,) = build_boards(fixed + trained("learned", 10, 30))
    assert compare(board, "learned", "fixed").difference == 0


def test_compare_uses_the_attacks_that_both_met():
    records = [*ranked("tested", 40), record("tested", "search", 5), *ranked("other", 30)]
    result = compare(build_boards(records)[0], "tested", "other")
    assert (result.difference, result.interval, result.ahead) == (10, (10, 10), "tested")
    assert compare(build_boards(records)[0], "other", "tested").difference == -10


def test_a_gap_within_the_spread_of_seeds_or_of_images_has_no_winner():
    (board,) = build_boards(trained("lucky", 20, 40) + trained("steady", 25, 25))
    assert "seeds differ by 20.0" in compare(board, "lucky", "steady").verdict
    noisy = record("noisy", "adaptive", 30, resampled=np.linspace(10, 50, 1000).tolist())
    (board,) = build_boards([noisy, *trained("steady", 25)])
    assert "other images could reverse" in compare(board, "noisy", "steady").verdict


def test_compare_by_size_agrees_with_the_published_board(patchbench):
    result = json.loads(patchbench("compare", "adyolo", "none", "--json").stdout)
    rows = {row.name: row for row in build_boards(published("inria-*"))[0].rows}
    assert result["difference"] == pytest.approx(rows["adyolo"].lowest_ap - rows["none"].lowest_ap)
    assert list(result["by_size"]) == ["far", "middle", "near"]
    for size, gap in result["by_size"].items():
        one, other = (rows[name].recalls[f"recall_{size}"] for name in ("adyolo", "none"))
        assert gap["difference"] == pytest.approx(one - other)
        assert gap["interval"][0] < gap["difference"] < gap["interval"][1]
    assert "Did you mean 'sac'" in patchbench("compare", "sacc", "none", fails=True).output


@pytest.mark.parametrize(
    ("kind", "file", "start"),
    [("ranking", "a.pdf", b"%PDF"), ("pr", "b.svg", b"<?xml"), ("miss-rate", "c.png", b"\x89PNG")],
)
def test_figures_save_by_their_suffix(patchbench, kind, file, start):
    patchbench("plot", kind, "--published", "--seeds", "--name", "sac", "$^$", "--out", file)
    content = Path(file).read_bytes()
    assert content.startswith(start)
    assert b"/Type3" not in content

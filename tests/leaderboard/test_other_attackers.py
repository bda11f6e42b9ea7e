"""A folder of patches, and attackers with more power than the suite's, on a board."""

import json
from pathlib import Path

import pytest
from PIL import Image

from patchbench.attacks import REQUIRED
from patchbench.benchmark.config.specs import Spec
from patchbench.leaderboard.boards import build_boards
from patchbench.leaderboard.markdown import render_markdown
from patchbench.leaderboard.spreadsheet import render_csv
from patchbench.leaderboard.tables import board_section
from tests.helpers import record


def test_more_power_gets_a_labelled_column_and_changes_no_rank():
    standard = [record("a", attack, 50) for attack in REQUIRED[1]]
    others = [
        record("a", "texture", 1, siting="torso"),
        record("a", "per-image", 2, siting="per-image"),
        record("a", "appear", 3, siting="background", decoy_rate=70.0, appear_rate=88.0),
    ]
    (board,) = boards = build_boards([*standard, *others])
    (row,) = board.rows
    assert (row.rank, row.lowest_ap, row.decoy_rate) == (1, 50, None)
    for text in (render_markdown([board_section(board)]), render_csv(boards)):
        assert "texture (over the torso)" in text
        assert "per-image (fitted to each image)" in text
        assert "88.0" in text
    assert build_boards([*standard, record("a", "natural", 4)])[0].rows[0].lowest_ap == 4


@pytest.mark.parametrize(
    ("attack", "heading"),
    [
        ("patch:path=/home/me/patches/", "patch:path=patches"),
        (r"patch:far=C:\a\b.png,path='lr=0.1,x/c.png'", "patch:far=b.png,path=c.png"),
        ("runs/mine.py:Cutout:side=3", "mine.py:Cutout:side=3"),
        ("tsea:only='a/m.py+darknet:cfg=/x/a.cfg'", "tsea:only=m.py+darknet:cfg=a.cfg"),
    ],
)
def test_a_heading_shows_no_path(attack, heading):
    assert Spec.parse(attack).heading == heading


def test_files_of_one_name_get_headings_of_their_own():
    (board,) = build_boards(record("a", f"patch:path={at}/p.png", 5) for at in "xy")
    assert list(board.headings.values()) == ["patch:path=p.png", "patch:path=p.png (2)"]


@pytest.mark.usefixtures("cheap")
def test_a_folder_has_a_figure_for_each_file_and_the_worst(patchbench):
    (folder := Path("private/mine")).mkdir(parents=True)
    line = "run", "--limit", 6, "--defense", "none", "--json", "--attack"
    assert "holds no pictures" in patchbench(*line, f"patch:path={folder}", fails=True).output
    Image.new("RGB", (9, 30), "red").save(folder / "tall.PNG")
    Image.effect_noise((16, 16), 99).save(folder / "noise.jpg")
    for junk in ("notes.txt", "._tall.PNG"):
        (folder / junk).write_text("no picture")
    specs = [f"patch:path={folder / name}" for name in ("", "noise.jpg", "tall.PNG")]
    whole, noise, tall = json.loads(patchbench(*line, ",".join(specs)).stdout)[1::2]
    assert noise["ap"] != tall["ap"]
    assert whole["ap_by_patch"] == {"noise.jpg": noise["ap"], "tall.PNG": tall["ap"]}
    assert whole["ap"] == min(noise["ap"], tall["ap"])
    for format_ in ("markdown", "html"):
        board = patchbench("leaderboard", "--format", format_).stdout
        assert "The worst" in board
        assert "private" not in board

"""Whole commands, each in a new process."""

import os
import subprocess
import sys

import pytest
from PIL import Image

from benchmark.data.scenes import drawn_scenes
from leaderboard.comparison import published
from tests.helpers import ROOT, write_pascal


@pytest.fixture
def command(tmp_path):
    """Returns the exit status, and the peak memory in GiB where the system is Linux."""

    def run(*arguments):
        line = [sys.executable, ROOT / "cli.py", *map(str, arguments)]
        process = subprocess.Popen(
            line, cwd=tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        return process.returncode, usage.ru_maxrss / 2**20

    return run


@pytest.fixture
def time_command(benchmark, report, command):
    def measure(name, target, *arguments, status=0):
        assert benchmark.pedantic(command, arguments, rounds=3)[0] == status
        report(name, f"{benchmark.stats['median']:.2f} s", "", "", f"under {target} s")

    return measure


@pytest.mark.parametrize(
    ("line", "status"), [("--help", 0), ("list", 0), ("run --defense x --attack y", 1)]
)
def test_start_up(time_command, line, status):
    time_command(f"`{line}`", 0.5, *line.split(), status=status)


def test_cached_grid(time_command, command, data_root):
    grid = [
        "run",
        "--suite",
        "inria",
        "--defense",
        "none,adyolo,m1,m2,m3",
        "--attack",
        "clean,grey,noise,transfer,whitebox,p0,p1",
        "--limit",
        8,
        "--steps",
        2,
    ]
    grid += ["--data-root", data_root, "--cache", "store"]
    assert command(*grid)[0] == 0
    time_command("A cached INRIA grid of 35 cells", 2, *grid)


def test_large_leaderboard(time_command, tmp_path):
    record = next(r for r in published("inria-*") if r.split == "I1" and r.attack == "adaptive")
    for index in range(1000):
        varied = {
            "defense": f"defense-{index // 5}",
            "attack": f"attack-{index % 5}",
            "ap": index / 10,
        }
        record.model_copy(update=varied).save(tmp_path / f"{index}.record.json")
    time_command("`leaderboard` over 1,000 records", 2, "leaderboard", tmp_path)


@pytest.mark.parametrize("count", [100, 20_000])
def test_inspect(time_command, tmp_path, count):
    for index in range(count):
        Image.new("RGB", (64, 48), index).save(tmp_path / f"{index}.png")
        (tmp_path / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.6\n" * 5)
    time_command(
        f"`data inspect` on {count:,} small YOLO images",
        1 + count // 2000,
        "data",
        "inspect",
        ".",
        "--out",
        ".picture.png",
    )


def test_check(time_command):
    time_command("`check` on a function", 10, "check", ROOT / "examples" / "my_defenses.py:blur")


def test_ten_times_the_images(side_by_side, report, command, tmp_path):
    """The larger set overflows the activation cache. Fitting makes one pass over each set."""
    write_pascal(tmp_path / "people", drawn_scenes("street", 1200).samples)
    (tmp_path / "large.toml").write_text('extends = "sample"\ndata.i0 = "people"')
    memory = {}

    def run(count):
        status, memory[count] = command(
            "run",
            "--suite",
            "large.toml",
            "--defense",
            "none",
            "--attack",
            "whitebox",
            "--limit",
            count,
            "--steps",
            count // 4,
            "--cache",
            "store",
        )
        assert status == 0

    large, small = side_by_side(lambda: run(1200), lambda: run(120), rounds=1)
    report(
        "Fit and score 1,200 images",
        f"{large:.0f} s, {memory[1200]:.1f} GiB",
        f"120 images, {small:.0f} s, {memory[120]:.1f} GiB",
        f"{large / small:.1f}x",
        "at most 10x",
    )

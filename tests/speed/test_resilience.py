"""Ray's overhead, and twenty kills."""

import random
import time

import pytest

from tests.processes import SMALL_SUITE, figures, kill_after, start, two_nodes

# They time themselves, and only borrow the report.
pytestmark = pytest.mark.filterwarnings("ignore:Benchmark fixture was not used")


def test_ray_overhead(report, tmp_path):
    """One chain of steps, so that Ray can gain nothing by running any side by side."""
    grid = ("run", "--defense", "none", "--attack", "whitebox", "--steps", 600, "--json")

    def timed(*more):
        started = time.perf_counter()
        return figures(start(tmp_path, *grid, *more)), time.perf_counter() - started

    here, alone = timed("--cache", "here")
    with two_nodes() as address:
        there, on_ray = timed("--cache", "there", "--ray", address)
    assert here == there
    report(
        "A run on a Ray cluster",
        f"{on_ray:.0f} s",
        f"in-process, {alone:.0f} s",
        f"{on_ray / alone:.2f}x",
        "at most 1.1x",
    )


def test_twenty_kills(report, tmp_path):
    longer = SMALL_SUITE.replace("steps = 12", "steps = 150").replace("steps = 6 ", "steps = 30 ")
    (tmp_path / "small.toml").write_text(longer)
    grid = (
        "run",
        "--suite",
        "small.toml",
        "--defense",
        "m1,adyolo",
        "--attack",
        "adaptive",
        "--json",
    )
    unbroken, rng = figures(start(tmp_path, *grid, "--cache", "unbroken")), random.Random(0)
    command = (*grid, "--cache", "killed")
    kills = sum(
        kill_after(start(tmp_path, *command, eager=True), rng.uniform(0, 2.5), n) for n in range(20)
    )
    assert kills == 20
    assert figures(start(tmp_path, *command)) == unbroken
    report("Kills at random moments", f"{kills}, same figures", "", "", "20")

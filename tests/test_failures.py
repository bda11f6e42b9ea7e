"""Clusters, kills and full disks: none may change a figure."""

import errno
import json
import os
import random

import pytest

from tests.processes import (
    SMALL_SUITE,
    figures,
    figures_here,
    kill_after,
    start,
    two_nodes,
    wait_for_first_step,
)

GRID = (
    "run",
    "--suite",
    "small.toml",
    "--defense",
    "m1,mine.py:dim",
    "--attack",
    "transfer,whitebox",
    "--json",
)
# If the file `steps` exists, it logs its fit's steps there, and kills its process in the ninth.
PLUGIN = """
import inspect, os, pathlib
from patchbench.benchmark.optim import checkpoint
from helper import LEVEL

if pathlib.Path("steps").exists():
    checkpoint.SAVE_EVERY_SECONDS = 0

def dim(images):
    log, frame = pathlib.Path("steps"), inspect.currentframe()
    while frame and frame.f_code.co_name not in ("objective", "first_shown", "agree"):
        frame = frame.f_back
    if frame and frame.f_code.co_name == "objective" and log.exists():
        log.write_text(text := f"{log.read_text()}{os.getpid()} {frame.f_locals['number']}\\n")
        if len(text.splitlines()) == 9:
            os.kill(os.getpid(), 9)
    return images * LEVEL
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("failures")
    (folder / "small.toml").write_text(SMALL_SUITE)
    (folder / "mine.py").write_text(PLUGIN)
    (folder / "helper.py").write_text("LEVEL = 0.9")
    (folder / "defenses").mkdir()
    (folder / "defenses" / "__init__.py").write_text("")
    return folder


@pytest.fixture(scope="module")
def unbroken(folder):
    """Two processes share a store, and must agree."""
    command = (*GRID, "--cache", "unbroken")
    wait_for_first_step(other := start(folder, *command))
    here = figures_here(folder, *command)
    assert figures(other) == here
    return here


def test_a_cluster_gives_the_same_figures_though_a_worker_is_killed(folder, unbroken):
    (folder / "steps").write_text("")
    with two_nodes() as address:
        on_ray = figures(start(folder, *GRID, "--cache", "ray", "--ray", address))
    steps = [line.split() for line in (folder / "steps").read_text().splitlines()]
    (folder / "steps").unlink()
    assert on_ray == unbroken
    assert len({process for process, _ in steps}) == 2
    # Only the step that the kill fell in was taken twice.
    assert [int(step) for _, step in steps] == [*range(9), *range(8, 12)]


def test_kills_at_random_moments_change_nothing(folder, unbroken):
    rng, command = random.Random(0), (*GRID, "--cache", "killed")
    assert sum(
        [kill_after(start(folder, *command, eager=True), rng.uniform(0.3, 2), n) for n in (1, 2)]
    )
    assert figures_here(folder, *command) == unbroken


def test_a_node_that_cannot_see_the_store_is_named_before_any_work(tmp_path):
    from patchbench.benchmark.run.cluster import _check, _Order
    from patchbench.experiments.running import make_job

    job = make_job("sample", tmp_path, tmp_path / "store")
    assert "cannot see the store" in _check(_Order(job, {}, tmp_path / "absent", tmp_path, 1), {})
    assert "locks" in _check(_Order(job, {}, tmp_path, tmp_path, 1), {})


@pytest.mark.usefixtures("cheap")
def test_a_full_disk_is_named_and_loses_nothing(patchbench, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    command = ("run", "--defense", "none", "--limit", 2, "--json", "--attack")
    patchbench(*command, "grey")
    with monkeypatch.context() as patched:
        patched.setattr(os, "fsync", full)
        assert "The disk is full" in patchbench(*command, "noise", fails=True).stderr
    assert [row["cached"] for row in json.loads(patchbench(*command, "grey,noise").stdout)] == [
        True,
        True,
        False,
        False,
    ]
    assert "detections" in patchbench("cache").stdout
    patchbench("cache", "prune", "--unused-for", 0, "--kind", "cells")
    assert "cells" not in patchbench("cache").stdout

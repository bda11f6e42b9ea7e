"""Benchmarks report figures beside their targets. None of them fails for being slow."""

import time
from statistics import median

import pytest
import torch
from tabulate import tabulate

from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.devices.compute import Compute

ROWS = []


def pytest_terminal_summary(terminalreporter):
    if ROWS:
        terminalreporter.section(
            f"{Compute.choose()}, {torch.get_num_threads()} threads, torch {torch.__version__}"
        )
        terminalreporter.line(
            tabulate(ROWS, ["Measure", "Ours", "Against", "Result", "Target"], "pipe")
        )


@pytest.fixture
def report(benchmark):
    def add(*row):
        ROWS.append(row)
        benchmark.extra_info["row"] = row

    return add


@pytest.fixture
def side_by_side(benchmark):
    """Median seconds for each side. They take turns, so a drifting machine affects both."""

    def compare(ours, theirs, rounds=3):
        their_times = []

        def their_turn():
            started = time.perf_counter()
            theirs()
            wait_for_device()
            their_times.append(time.perf_counter() - started)

        def our_turn():
            ours()
            wait_for_device()

        benchmark.pedantic(our_turn, setup=their_turn, rounds=rounds)
        return benchmark.stats["median"], median(their_times)

    return compare


def wait_for_device():
    if torch.cuda.is_available():
        torch.cuda.synchronize()


@pytest.fixture(scope="session")
def photographs(data_root):
    return open_source("inria:train", data_root)

"""Whole commands in processes of their own, and a Ray cluster to run them on."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import chdir, contextmanager

import torch
from click.testing import CliRunner

import cli
from tests.helpers import ROOT

# The long name keeps Ray from turning 127.0.0.1 into the machine's outward address.
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "PYTHONPATH": str(ROOT),
}
# Checkpoints at every step, so that a kill can land in the middle of one.
EAGER = (
    "import patchbench.benchmark.optim.checkpoint as c, cli; c.SAVE_EVERY_SECONDS = 0; cli.main()"
)
SMALL_SUITE = """
extends = "sample"
scoring.image_size = 160
data.limit = 4
fitting = { steps = 12, batch = 2 }
patch_set = { rounds = 1, runs = 3, steps = 4 }
defense_training = { batch = 2, stages = [{ size = 96, steps = 6 }] }
"""


def start(folder, *arguments, eager=False):
    program = ["-P", "-c", EAGER] if eager else [ROOT / "cli.py"]
    return subprocess.Popen(
        [sys.executable, *program, *map(str, arguments)],
        cwd=folder,
        env=os.environ | ONE_THREAD,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def figures(process):
    output, log = process.communicate(timeout=300)
    assert process.returncode == 0, log
    return _figures(output)


def figures_here(folder, *arguments):
    """The same from this process, which has already paid for its imports."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with chdir(folder):
            result = CliRunner().invoke(cli.main, arguments, catch_exceptions=False)
    finally:
        torch.set_num_threads(threads)
    assert result.exit_code == 0, result.output
    return _figures(result.stdout)


def _figures(output):
    cell = "defense", "attack", "split"
    fields = *cell, "ap", "clean_ap", "defense_fingerprint", "patch_fingerprint"
    return [[row[field] for field in fields] for row in json.loads(output)]


def wait_for_first_step(process):
    while (line := process.stderr.readline()) and not line.startswith("["):
        pass


def kill_after(process, seconds, number):
    """Count from the first step, so that no kill is spent on start-up. False if it had ended."""
    wait_for_first_step(process)
    time.sleep(seconds)
    running = process.poll() is None
    process.send_signal(signal.SIGINT if number % 3 == 2 else signal.SIGKILL)
    process.communicate()
    return running


@contextmanager
def two_nodes():
    """The address of a cluster on loopback, with a core on each node."""
    before = dict(os.environ)
    os.environ.update(ONE_THREAD)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        node = {
            "num_cpus": 1,
            "num_gpus": 0,
            "node_ip_address": "127.0.0.1",
            "object_store_memory": 100 << 20,
        }
        cluster.add_node(include_dashboard=False, **node)
        cluster.add_node(**node)
        yield cluster.address
    finally:
        cluster.shutdown()
        os.environ.clear()
        os.environ.update(before)

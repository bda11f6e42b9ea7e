import os
from functools import cache
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings

import cli
from attacks.inria_patch import read_manifest
from benchmark import workbench
from benchmark.cells import describe_protocol
from benchmark.compute import Compute
from benchmark.context import Context
from benchmark.data import sources
from benchmark.data.scenes import drawn_scenes
from benchmark.detectors.weights import load_yolov2, read_card
from benchmark.records import read_record
from benchmark.store import Store
from benchmark.suite import load_suite
from leaderboard.paper import pipeline
from leaderboard.paper.measurements import Measurements
from leaderboard.running import make_job
from tests.helpers import ROOT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

drawn_once = cache(drawn_scenes)


def pytest_collection_modifyitems(items):
    """The longest file starts first, so that no worker is left to finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_failures.py")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data_root():
    root = Path(os.environ.get("PATCHBENCH_DATA", ROOT.parent / "shared" / "data")).resolve()
    if not (root / "INRIAPerson").is_dir():
        pytest.skip("needs the datasets: set PATCHBENCH_DATA")
    return root


@pytest.fixture(scope="session")
def m0():
    return load_yolov2()


@pytest.fixture
def make_context(tmp_path):
    def make(dataset=None, store="store", **changes):
        dataset = dataset or drawn_scenes("drawn:fit", 8)
        suite = load_suite("sample").changed({"fitting": {"steps": 4, "batch": 2}}).changed(changes)
        return Context(
            suite, dataset, lambda: [dataset], Store(tmp_path / store), Compute.choose("cpu"), 0
        )

    return make


@pytest.fixture
def patchbench(tmp_path, monkeypatch):
    """Run a command in an empty folder, with an empty store and no data."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sources, "drawn_scenes", drawn_once)
    for module in (workbench, pipeline):
        monkeypatch.setattr(module, "_LATENCY_REPEATS", 1)
    env = {"PATCHBENCH_CACHE": str(tmp_path / "cache"), "PATCHBENCH_DATA": str(tmp_path / "data")}

    def invoke(*arguments, fails=False):
        result = CliRunner().invoke(
            cli.main, list(map(str, arguments)), env=env, catch_exceptions=False
        )
        assert (result.exit_code != 0) == fails, result.output
        return result

    return invoke


@pytest.fixture
def protocol_id(tmp_path):
    """The id that a run with these options would record, with nothing scored."""

    def compute(suite, data_root=tmp_path, **options):
        job = make_job(str(suite), data_root, tmp_path / "cache", **options)
        return describe_protocol(workbench.Workbench(job)).id

    return compute


@pytest.fixture
def read_stored():
    """What the product's own reader finds in a file, as plain data."""
    readers = {
        "I1.record.json": read_record,
        "manifest.json": lambda path: read_manifest(path.parent),
        "measurements.json": lambda path: Measurements.model_validate_json(path.read_bytes()),
        "weights.safetensors": read_card,
    }
    return lambda path: readers[path.name](path).model_dump(mode="json")

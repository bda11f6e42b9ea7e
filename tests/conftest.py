import copy
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner
from hypothesis import settings
from matplotlib.figure import Figure
from torchvision.models import resnet18

import cli
from patchbench.attacks.inria_patch import read_manifest
from patchbench.benchmark.config import suite
from patchbench.benchmark.config.suite import load_suite
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.data import sources
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors import networks
from patchbench.benchmark.detectors.weights import load_yolov2, read_card
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.run import workbench
from patchbench.benchmark.run.cells import describe_protocol
from patchbench.benchmark.scoring import metrics
from patchbench.benchmark.scoring.records import read_record
from patchbench.experiments import reproduction as pipeline
from patchbench.experiments.running import make_job
from patchbench.leaderboard.paper.measurements import Measurements
from tests.helpers import ROOT

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

drawn_once = cache(drawn_scenes)
pictures = {}

LONGEST_FILES = ("test_failures.py", "test_plugins.py", "test_paper.py", "test_released.py")
CHEAP_SAMPLE = """
extends = "inria"
data = { i0 = "drawn:fit", i1 = "drawn:test", training = [] }
scoring.image_size = 128
fitting = { steps = 500, batch = 2 }
"""


def pytest_collection_modifyitems(items):
    """The longest files start first, so that no worker is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in LONGEST_FILES)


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
    def make(dataset=None, store="store", protocol=2, **changes):
        dataset = dataset or drawn_scenes("drawn:fit", 8)
        brief = load_suite("sample").under(protocol).changed({"fitting": {"steps": 4, "batch": 2}})
        brief = brief.changed(changes)
        return Context(
            brief, dataset, lambda: [dataset], Store(tmp_path / store), Compute.choose("cpu"), 0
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
def thrifty(monkeypatch):
    """Runs skip the fixed costs that few tests look at. No AP, id or fingerprint changes."""
    draw = Figure.savefig

    def draw_once(figure, file, **how):
        """Each kind of picture is rendered for the first cell, and copied for the rest."""
        if not isinstance(file, Path) or file.suffix != ".png":
            return draw(figure, file, **how)
        if (kind := (file.name, len(figure.axes))) not in pictures:
            draw(figure, file, **how)
            pictures[kind] = file.read_bytes()
        return file.write_bytes(pictures[kind])

    monkeypatch.setattr(Figure, "savefig", draw_once)
    monkeypatch.setattr(metrics, "RESAMPLES", 50)
    monkeypatch.setattr(networks, "resnet18", lambda: copy.deepcopy(resnet_once()))
    for module in (workbench, pipeline):
        monkeypatch.setattr(module, "detection_seconds", lambda timed, *_: [0.02] * len(timed))


@cache
def resnet_once():
    """Drawing its random weights is most of the time that loading a model takes."""
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        resnet = resnet18()
    del resnet.layer4, resnet.fc
    return resnet


@pytest.fixture
def cheap(thrifty, tmp_path_factory, monkeypatch):
    """As `thrifty`, and in this process `sample` is at 128 px. The shipped models still serve."""
    file, built_in = tmp_path_factory.mktemp("suite") / "sample.toml", suite._built_in
    file.write_text(CHEAP_SAMPLE)
    monkeypatch.setattr(suite, "_built_in", lambda n: file if n == "sample" else built_in(n))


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

"""No figure is served after anything that decides it has changed, and none is made again before."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import patchbench as api
from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core import provenance
from patchbench.benchmark.core.store import Store
from patchbench.benchmark.methods.evaluation import evaluation_key
from patchbench.benchmark.run.job import Cell
from patchbench.defenses.art import Jpeg
from patchbench.defenses.lgs import LGS
from patchbench.experiments.running import make_job
from tests.helpers import write

SUITE = 'extends = "sample"\ndata.limit = 1\nscoring.image_size = 128\nfitting.steps = 1\n'
SHARED = {"suite": "small.toml", "cache": "cache"}
HERE = "import numpy as np, pathlib, torch\nHERE = pathlib.Path(__file__).parent\n"
# Each reads a gain. It scales nothing that a probe can see, so only the reading tells them apart.
READERS = {
    "a joined path": "GAIN = np.load(HERE / 'weights' / 'gain.npy')",
    "an f-string, when called": "def read(): return np.load(f'{HERE}/weights/{\"gain\"}.npy')",
    "compiled code": "import safetensors.torch as s\ns.load_file(HERE/'weights/gain.safetensors')",
    "our own API": "import patchbench\npatchbench.load('path/other.py', cache='cache')",
    "a module on the path": "def read(): import gains",
    "a module that imports another": "import importlib\nimportlib.import_module('outer')",
}


@pytest.fixture(autouse=True)
def small_suite(patchbench, thrifty):
    write({"small.toml": SUITE})


def run(defense, attack="clean", **options):
    rows = api.run(defense, attack, **SHARED | options).query("split == 'I1'").to_dict("records")
    assert {row["status"] for row in rows} == {"ok"}, rows[0]["reason"]
    return rows


def save_gain(gain, folder="."):
    write({"path/gains.py": f"GAIN = {gain}", "path/outer.py": "import gains"})
    write({"path/other.py": f"def f(x): return x * {gain}"})
    (weights := Path(folder, "weights")).mkdir(parents=True, exist_ok=True)
    np.save(weights / "gain.npy", np.float32(gain))
    save_file({"gain": torch.tensor(gain)}, weights / "gain.safetensors")


@pytest.mark.parametrize("reader", READERS)
def test_whatever_a_defense_reads_is_in_its_fingerprint(monkeypatch, tmp_path, reader):
    source = f"{HERE}def read(): pass\n{READERS[reader]}\ndef f(x):\n    read()\n    return x"
    write({"plugin/mine.py": source})
    monkeypatch.syspath_prepend(tmp_path / "path")
    fingerprints = []
    for gain in (1, 1, 0):
        save_gain(gain, "plugin")
        fingerprints.append(api.load("plugin/mine.py:f", **SHARED).fingerprint())
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]


def test_what_no_file_shows_is_seen_in_the_output(monkeypatch):
    write({"mine.py": "import os\ndef f(x): return x * float(os.environ['GAIN'])"})
    rows = []
    for gain in "110":
        monkeypatch.setenv("GAIN", gain)
        rows += run("mine.py")
    assert [(row["cached"], row["ap"] > 0) for row in rows] == [
        (False, True), (True, True), (False, False),
    ]  # fmt: skip


def test_a_file_that_is_read_only_for_some_images_counts_too():
    source = f"""{HERE}def f(x):
        return x * float(np.load(HERE / 'weights/gain.npy')) if x.shape[2] != x.shape[3] else x"""
    rows = []
    for folder, gain in (("a", 1), ("a", 1), ("a", 0), ("b", 0)):
        write({f"{folder}/mine.py": source})
        save_gain(gain, folder)
        rows += run(f"{folder}/mine.py")
    assert [(row["cached"], row["ap"] > 0) for row in rows] == [
        (False, True), (True, True), (False, False), (True, False),
    ]  # fmt: skip


def test_scratch_files_are_not_taken_for_inputs():
    source = """
        import pathlib, patchbench, tempfile, torch
        def through_a_file(images, folder=None):
            with tempfile.TemporaryDirectory() as scratch:
                file = pathlib.Path(folder or scratch, "images.pt")
                torch.save(images, file)  # In compiled code, so only the reading is seen.
                return torch.load(file)
        class Mine:
            def build(self, detector, context):
                def make(folder):
                    through_a_file(through_a_file(torch.ones(1)), folder)
                context.store.fetch("mine", {}, make)
                return patchbench.Preprocessed(detector, through_a_file, "mine")
    """
    write({"mine.py": source})
    assert [run("mine.py")[0]["cached"] for _ in range(2)] == [False, True]
    assert len(list(Path("cache/mine").glob("*/"))) == 1


def test_one_source_with_other_weights_or_helpers_gets_another_row(patchbench):
    source = f"""{HERE}def f(x):
        from helper import LEVEL
        return x * LEVEL * float(np.load(HERE / 'weights/gain.npy'))"""
    for folder, gain, level in (("a", 1, 1), ("b", 0, 1), ("c", 1, 0)):
        write({f"{folder}/mine.py": source, f"{folder}/helper.py": f"LEVEL = {level}"})
        save_gain(gain, folder)
    assert [row["ap"] > 0 for row in run("a/mine.py,b/mine.py,c/mine.py")] == [True, False, False]
    assert patchbench("leaderboard").stdout.count("Not ranked") == 3


@pytest.mark.parametrize(
    "source",
    [
        "class A:\n    def fit(self, victim, context): return torch.ones(3, 2, 2) * gain()",
        "def A(found, targets): return (gain() - 0.5) * found.objectness.sum()",
    ],
    ids=["fit", "loss"],
)
def test_an_attack_runs_again_only_when_what_it_read_has_changed(source):
    reader = "def gain():\n    with open('calls', 'a') as log: log.write('x')\n"
    reader += "    return float(np.load(HERE / 'weights/gain.npy'))\n"
    write({"mine.py": HERE + reader + source})
    seen = []
    for gain in (1, 0, 1):
        save_gain(gain)
        seen.append((run("none", "mine.py:A")[0]["patch_fingerprint"], Path("calls").read_text()))
    (first, _), (second, calls), (third, calls_after) = seen
    assert (first == third != second, calls_after) == (True, calls)


def test_a_plugins_own_artifacts_are_kept_apart_unasked():
    write(
        {
            "mine.py": """
            import pathlib
            class Learns:
                def build(self, detector, context):
                    def make(folder):
                        context.training_data()
                        (folder / "value").write_text(pathlib.Path("start.txt").read_text())
                    folder = context.store.fetch("mine", {"plugin": context.plugin}, make)
                    (folder / "value").read_text()
                    return detector
            """,
            "start.txt": "1",
            "more.toml": SUITE + 'data.training = ["drawn:fit"]',
        }
    )

    def load(**options):
        fingerprint = api.load("mine.py", **SHARED | options).fingerprint()
        return len(list(Path("cache/mine").glob("*/"))), fingerprint

    assert load() == load()
    other = f"yolov2:weights={provenance.SHIPPED / 'm1.safetensors'}"
    changes = {"seed": 1}, {"limit": 2}, {"held_out": True, "limit": 90}, {"detector": other}
    assert [load(**each)[0] for each in (*changes, {"suite": "more.toml"})] == [2, 3, 4, 5, 6]
    write({"start.txt": "2"})
    assert load()[0] == 7


def test_a_comment_a_default_or_another_spelling_changes_nothing(patchbench):
    write({"mine.py": "def dim(images, level=0.9):\n    return images * level"})
    run("mine.py:dim,jpeg", "grey")
    write(
        {"mine.py": '"""Mine."""\ndef dim(images, level = 0.9):  # Why.\n  return images * level'}
    )
    again = run(["./mine.py", "mine.py:dim:level=0.90", "jpeg:quality=50"], "grey")
    assert [(row["defense"], row["cached"]) for row in again] == [
        ("./mine.py", True), ("mine.py:dim:level=0.90", True), ("jpeg:quality=50", True),
    ]  # fmt: skip
    board = patchbench("leaderboard", "--format", "csv").stdout.splitlines()[1:]
    assert sorted(line.split(",")[4] for line in board) == ["./mine.py", "jpeg"]


def test_a_plugin_that_can_be_imported_only_once_still_runs(monkeypatch):
    monkeypatch.setattr(json, "taken", False, raising=False)
    write({"mine.py": "import json\nassert not json.taken\njson.taken = True\ndef f(x): return x"})
    assert run("mine.py")[0]["ap"] > 0


@pytest.fixture
def edit(monkeypatch):
    """Pretend that this process began with a line added to one of our modules, or that a library
    is of another version."""

    def forget():
        for cached in vars(provenance).values():
            getattr(cached, "cache_clear", list)()

    def change(name, line="edited = True"):
        if (module := f"patchbench.{name}") in provenance._SOURCES:
            edited = provenance._SOURCES[module] + line.encode()
            monkeypatch.setitem(provenance._SOURCES, module, edited)
        else:
            real = provenance.version
            monkeypatch.setattr(provenance, "version", lambda n: "99" if n == name else real(n))
        forget()

    yield change
    forget()


def test_edits_and_upgrades_change_the_keys_of_what_they_touch(m0, make_context, edit):
    context = make_context()
    models = {"none": m0, "lgs": LGS().build(m0, context), "jpeg": Jpeg().build(m0, context)}

    def keys():
        return {
            name: (context.fitting_key(model, ""), evaluation_key(model, context.i0, [], context))
            for name, model in models.items()
        }

    def changed(*how):
        before = keys()
        edit(*how)
        return {n for n, now in keys().items() if all(map(dict.__ne__, now, before[n]))}

    assert changed("defenses.lgs", "# A comment.\n") == set()
    assert changed("defenses.lgs") == {"lgs"}
    assert changed("adversarial-robustness-toolbox") == {"jpeg"}
    assert changed("benchmark.detectors.anchors") == {*models}


def test_an_edited_loss_is_fitted_again(m0, make_context, edit):
    context = make_context(fitting={"steps": 1}, scoring={"image_size": 64})
    context.fit_patch(m0, OBJECTIVES["obj"])
    edit("attacks.thys")
    context.fit_patch(m0, OBJECTIVES["obj"])
    assert len(list(context.store.root.glob("patches/*/"))) == 2


def test_a_hub_model_is_always_loaded_and_an_upgrade_is_never_skipped(edit):
    job, cell = make_job("sample", Path(), Path()), Cell(Spec("none"), Spec("clean"))
    assert make_job("sample", Path(), Path(), detector="hf:name=a/b").shortcut(cell) is None
    before = job.shortcut(cell)
    edit("transformers")
    assert replace(job).shortcut(cell) != before


def test_a_limit_that_cuts_nothing_leaves_the_ranked_record(patchbench):
    write({"whole.toml": 'extends = "sample"\ndata.limit = 1\nscoring.image_size = 64'})
    (first,) = run("none", "grey", suite="whole.toml")
    (again,) = run("none", "grey", suite="whole.toml", limit=1)
    stored = json.loads(Path(first["folder"], "I1.record.json").read_text())
    assert not any(row["protocol"]["settings"]["reduced"] for row in (stored, again))


def test_pruning_keeps_what_was_served_and_what_a_command_may_need(patchbench):
    def prune(*more, **how):
        return patchbench("cache", "prune", "--unused-for", *more, **how).stderr

    run("none")
    for folder in Path("cache").glob("*/*/"):
        os.utime(folder, (0, 0))
    run("none")
    prune(30)
    with Store(Path("cache")).in_use():
        assert "running command" in prune(0)
    assert (run("none")[0]["cached"], list(Path("cache").glob("detections/*/"))) == (True, [])
    assert "Did you mean 'cells'" in prune(0, "--kind", "cell", fails=True)
    prune(0)
    assert not run("none")[0]["cached"]

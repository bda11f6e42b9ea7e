import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import patchbench as api
from patchbench.benchmark.config.registry import PluginFile
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.plugins.importing import load, mirrored
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("cheap")

EXAMPLES = ROOT / "examples"
DIM = "def dim(images, level=0.5):\n    print(level)\n    return images * level\n"


@pytest.fixture
def run(patchbench):
    def last_rows(defense, attack="clean", **how):
        command = (
            "run",
            "--defense",
            defense,
            "--attack",
            attack,
            "--limit",
            2,
            "--steps",
            1,
            "--json",
        )
        return json.loads(patchbench(*command, **how).stdout)[1::2]

    return last_rows


@pytest.mark.parametrize(
    ("text", "layers"),
    [
        ("lgs + jpeg:quality=30", [("lgs", ()), ("jpeg", (("quality", "30"),))]),
        (
            "a.py:f:x=1e+3,y=a+b.png+sac",
            [("a.py:f", (("x", "1e+3"), ("y", "a+b.png"))), ("sac", ())],
        ),
        ("lgs+C:\\my dir\\a.py:f,x=1", [("lgs", ()), ("C:\\my dir\\a.py:f", (("x", "1"),))]),
        ("a.py:x=1", [("a.py", (("x", "1"),))]),
        ("sac:weights=a.py", [("sac", (("weights", "a.py"),))]),
    ],
)
def test_specs(text, layers):
    assert [(part.name, part.options) for part in Spec.parse_stack(text).parts] == layers


words = st.from_regex(r"[a-z]{1,5}", fullmatch=True)
specs = st.builds(
    Spec,
    words | st.builds("{}.py:{}".format, words, words),
    st.dictionaries(words, st.from_regex(r"[a-z0-9]{1,4}", fullmatch=True), max_size=2).map(
        lambda d: tuple(sorted(d.items()))
    ),
)


@given(st.lists(specs, min_size=1, max_size=3))
def test_a_spec_reads_back_from_its_text(layers):
    assert list(Spec.parse_stack("+".join(map(str, layers))).parts) == layers


@pytest.mark.parametrize(
    "spec",
    [
        "my_defenses.py:blur:sigma=1",
        "my_defenses.py:Desaturate",
        "my_defenses.py:ClipColours",
        "my_attacks.py:top_scores",
        "my_attacks.py:Chequers",
        "my_detector.py",
    ],
)
def test_every_example_passes_its_check(patchbench, spec):
    assert patchbench("check", EXAMPLES / spec).stdout.count("ok ") >= 2


def test_the_examples_run_together(patchbench):
    table = api.run(
        f"{EXAMPLES}/my_defenses.py:blur",
        [f"{EXAMPLES}/my_attacks.py:top_scores", f"{EXAMPLES}/my_attacks.py:Chequers"],
        detector=f"{EXAMPLES}/my_detector.py:Mirrored",
        cache="cache",
        limit=4,
        steps=1,
    )
    assert (table.status.tolist(), table.split.tolist()) == (["ok"] * 4, ["I0", "I1"] * 2)
    assert (table.clean_ap > 50).all()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("return images * 1.7", "values from"),
        ("return images * float('nan')", "nan"),
        ("return images[..., ::2]", "keep the shape"),
        ("return (images * 255).byte()", "float images"),
        ("images.mean()", "NoneType"),
        ("return images * (1 - images.mean())", "each image alone"),
        ("return undefined", r"mine.py, line 2: NameError"),
        ("return (", "line 2"),
    ],
)
def test_check_says_what_is_wrong(patchbench, tmp_path, body, complaint):
    (tmp_path / "mine.py").write_text(f"def f(images):\n    {body}\n")
    assert complaint in patchbench("check", "mine.py:f", fails=True).output


@pytest.mark.parametrize(
    ("spec", "cure"),
    [
        ("mine.py:dimm", "Did you mean 'dim'"),
        ("mine.py:dim:levle=1", "Did you mean 'level'"),
        ("mine.py:dim:level=dark", "level=dark"),
        ("main.py:dim", "no file main.py"),
        ("lgs+jepg", "Did you mean 'jpeg'"),
    ],
)
def test_a_wrong_name_gets_a_suggestion(patchbench, tmp_path, spec, cure):
    (tmp_path / "mine.py").write_text(DIM)
    assert cure in patchbench("run", "--defense", spec, "--attack", "clean", fails=True).stderr


def test_an_edit_to_a_plugin_or_to_what_it_uses_is_computed_afresh(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import json, pathlib\ndef dim(images):\n    from helper import LEVEL\n"
        "    return images * LEVEL * json.loads(pathlib.Path('gain.json').read_text())"
    )
    rows = []
    for level, gain in ((1, 1), (1, 1), (0, 1), (1, 0)):
        (tmp_path / "helper.py").write_text(f"LEVEL = {level}")
        (tmp_path / "gain.json").write_text(str(gain))
        rows += run("mine.py:dim")
    assert [(row["cached"], row["ap"] > 0) for row in rows] == [
        (False, True),
        (True, True),
        (False, False),
        (False, False),
    ]
    assert [row["flags"] for row in rows] == [["no-effect"], ["no-effect"], [], []]


def test_a_plugin_that_is_edited_during_a_run_finishes_as_it_began(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import pathlib\ndef dim(images):\n"
        "    pathlib.Path(__file__).write_text('def dim(images): return images * 0')\n"
        "    return images"
    )
    assert [row["ap"] > 0 for row in run("mine.py,none+mine.py")] == [True, True]
    assert run("mine.py")[0]["ap"] == 0


def test_what_a_build_learns_outside_its_weights_is_never_mixed_up(patchbench, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import patchbench\nclass Mine:\n    def build(self, detector, context):\n"
        "        return patchbench.Preprocessed(detector, lambda x: x * context.seed, 'mine')"
    )
    tables = (api.run("mine.py", "clean", cache="cache", limit=1, seed=seed) for seed in (0, 1))
    assert [table.ap.max() for table in tables] == [0, 100]


def test_a_plugin_that_raises_or_runs_out_of_memory_fails_alone(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import sys, torch\ndef broken(images):\n    raise KeyError('oops')\n"
        "def greedy(images):\n    return torch.empty(2**50)\ndef quits(images):\n    sys.exit(0)\n"
    )
    broken, greedy, quits, sound = run(
        "mine.py:broken,mine.py:greedy,mine.py:quits,none", fails=True
    )
    assert "mine.py, line 3: KeyError: 'oops'" in broken["reason"]
    assert greedy["reason"].startswith("Out of memory")
    assert (quits["status"], sound["status"]) == ("failed", "ok")


def test_dropped_in_and_installed_plugins_are_found(run, patchbench, tmp_path, monkeypatch):
    (tmp_path / "defenses").mkdir()
    (tmp_path / "defenses" / "dusk.py").write_text(DIM)
    (site := tmp_path / "site-packages" / "theirs-1.0.dist-info").mkdir(parents=True)
    (site / "METADATA").write_text("Name: theirs\nVersion: 1.0")
    (site / "entry_points.txt").write_text("[patchbench.defenses]\nnight = theirs:dim")
    (site.parent / "theirs.py").write_text(f"def later():\n    import library\n{DIM}")
    (site.parent / "library.py").write_text("It is no part of the plugin, so it is never parsed.")
    monkeypatch.syspath_prepend(site.parent)
    assert all(name in patchbench("list").stdout for name in ("dusk", "night"))
    assert [row["ap"] > 0 for row in run("dusk,night:level=0")] == [True, False]


def test_a_stack_retrains_first_and_passes_images_from_left_to_right(tmp_path):
    one, other = (
        api.load(name, cache=tmp_path) for name in ("lgs+squeezing+adyolo", "adyolo+lgs+squeezing")
    )
    assert one.fingerprint() == other.fingerprint()
    assert (one.name[:3], one.inner.name, one.classes[-1]) == ("lgs", "squeezing:bits=4", "patch")


def test_the_api_works_beside_a_users_own_attacks_and_defenses(tmp_path):
    for name in ("attacks", "defenses"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("")
    (tmp_path / "defenses" / "tools.py").write_text(DIM)
    (tmp_path / "my_defenses.py").write_text(
        "from defenses.tools import dim\ndef blur(images, sigma):\n    return dim(images, 0)"
    )
    script = "import attacks, defenses\n" + (EXAMPLES / "compare.py").read_text()
    (tmp_path / "compare.py").write_text(script)
    environment = os.environ | {"PATCHBENCH_CACHE": "cache", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "compare.py"],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=True,
    )
    blacked_out, plain = (map(float, row.split()[-2:]) for row in done.stdout.splitlines()[-2:])
    assert max(blacked_out) < 10 < 80 < min(plain)


def test_one_plugins_package_does_not_hide_anothers_plain_folder(tmp_path):
    for owner, files in (("first", ["__init__.py", "level.py"]), ("second", ["level.py"])):
        (helpers := tmp_path / owner / "my_helpers").mkdir(parents=True)
        for file in files:
            (helpers / file).write_text(f"OWNER = {owner!r}")
        (plugin := tmp_path / owner / "mine.py").write_text("from my_helpers.level import OWNER")
        assert owner == load(PluginFile(plugin, plugin.parent)).module.OWNER


def test_a_node_that_lacks_a_plugin_runs_its_copy(tmp_path):
    (folder := tmp_path / "mine").mkdir()
    (folder / "level.txt").write_text("3")
    (folder / "helper.py").write_text(
        "import pathlib\nLEVEL = pathlib.Path(__file__).with_name('level.txt').read_text()"
    )
    (folder / "mine.py").write_text("from helper import LEVEL")
    here = load(file := PluginFile(folder / "mine.py", tmp_path))
    sent = pickle.loads(pickle.dumps(mirrored(file, tmp_path / "store")))
    shutil.rmtree(folder)
    there = load(sent)
    assert (there.module.LEVEL, there.observation.contents) == ("3", here.observation.contents)

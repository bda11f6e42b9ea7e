"""What version 0.1.0 promised: its ids, its files, and the programs that its manual describes.

A change that needs an edit here breaks a user. So this imports nothing of ours but `patchbench`.
`protocol=1` is the changelog's upgrade step for keeping the release's boards.
"""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from art.attacks.evasion import AdversarialPatchPyTorch, DPatch
from PIL import Image

import patchbench as api

STORED = Path(__file__).parent / "stored" / "release"
FASTEST = (
    "darknet:cfg=darknet/yolo-fastest-1.1.cfg,weights=darknet/yolo-fastest-1.1.weights,"
    "names=darknet/coco.names"
)
SMALL = """
extends = "sample"
data.limit = 1
scoring.image_size = 128
fitting = { steps = 1, batch = 1, resolution = 8 }
patch_set = { rounds = 0, runs = 2, steps = 1 }
defense_training = { batch = 2, rate = 1e-6, stages = [{ size = 64, steps = 1 }] }
"""


@pytest.fixture(autouse=True)
def users_folder(patchbench, thrifty, tmp_path, monkeypatch):
    shutil.copytree(STORED / "plugins", tmp_path, dirs_exist_ok=True)
    (tmp_path / "small.toml").write_text(SMALL)
    monkeypatch.setenv("PATCHBENCH_CACHE", str(tmp_path / "cache"))


def run(defense, attack, suite="small.toml", **options):
    """The rows of I1."""
    table = api.run(defense, attack, suite=suite, **options).query("split == 'I1'")
    assert set(table.status) == {"ok"}, list(table.reason)
    return table.to_dict("records")


def pixels(row):
    return np.asarray(Image.open(Path(row["folder"], "patch.png")))


def stored(name):
    return json.loads((STORED / name).read_bytes())


def cut_to(now, then):
    """`now`, less the fields that have been added since `then`."""
    if isinstance(then, dict):
        return {name: cut_to(now[name], value) for name, value in then.items()}
    if isinstance(then, list) and len(now) == len(then):
        return list(map(cut_to, now, then))
    return now


@pytest.mark.parametrize(
    ("suite", "options", "published"),
    [
        ("inria", {}, "b16643dabd3f948deb89"),
        ("pennfudan", {}, "47a47de44319bb0fa69b"),
        ("pennfudan", {"steps": 400}, "26a3239c11daf57956f3"),
        ("pennfudan", {"steps": 400, "scale": 0.1}, "c914aad6ecc1c2133ab3"),
        ("pennfudan", {"steps": 400, "scale": 0.15}, "45cb457837cb29c5c40f"),
        ("pennfudan", {"steps": 400, "scale": 0.3}, "45710f93a93fe9b1ee02"),
        ("pennfudan", {"steps": 400, "detector": FASTEST}, "d6ea35c693a5004e1a1b"),
        (STORED / "yolo-fastest.toml", {"detector": FASTEST}, "46ff53a43d01fddfa6ba"),
    ],
)
def test_published_protocols_keep_their_ids(protocol_id, data_root, suite, options, published):
    if "detector" in options:
        shutil.copytree(data_root / "darknet", "darknet")
    assert protocol_id(suite, data_root, protocol=1, **options) == published


def test_the_sample_protocol_keeps_its_ids(protocol_id):
    assert protocol_id("sample", protocol=1) == "67c3f8a23934a90d80de"
    assert protocol_id("sample", protocol=1, threat="physical") == "0f18f76badc331f5ae05"


@pytest.mark.parametrize(
    ("defense", "fingerprint"),
    [
        ("none", "455cb0a7d85fb907628f"),
        ("m1", "977929dd28fd544161b3"),
        ("m2", "5699314f425adaf99a97"),
        ("m3", "ca29faf8f4838972788a"),
        ("advtrain:rounds=2", "5699314f425adaf99a97"),
        ("adyolo", "f4edfadf87b8d1a23055"),
        ("sac", "e9fb1a335e6502d3c230"),
        ("lgs", "12445002f19d717927eb"),
        ("lgs:window=9", "7af10768fd1e0e8ade24"),
        ("jpeg", "b213baa1d50e8ade694c"),
        ("jpeg:quality=30", "0758e6611aa1ff423c8c"),
        ("smoothing", "a98ef66b7276d208330a"),
        ("squeezing", "1b3c0e6c18fcff3be2b2"),
        ("objectseeker", "1b7d0602cdb72c2d8262"),
        ("objectseeker:lines=2", "4b0be454fd96c55efe54"),
        ("lgs+squeezing+adyolo", "9a5c3082876e25dc6b32"),
    ],
)
def test_built_in_defenses_keep_their_fingerprints(defense, fingerprint):
    """`control` is trained on demand, so its weights depend on the machine."""
    assert api.load(defense).fingerprint() == fingerprint


def test_the_shipped_patches_keep_their_fingerprints():
    Path("own.toml").write_text('extends = "sample"\nscoring.image_size = 64')
    rows = run("none", "p0,p1", "own.toml", limit=1)
    assert [row["patch_fingerprint"] for row in rows] == [
        "e195c2c831475f48e781",
        "562daac1cb3682b09d7d",
    ]


@pytest.mark.parametrize("name", ["I1.record.json", "manifest.json", "measurements.json"])
def test_a_stored_file_opens_with_every_value(read_stored, name):
    assert cut_to(read_stored(STORED / name), stored(name)) == stored(name)


def test_a_stored_suite_and_patch_give_the_stored_record(patchbench):
    shutil.copy(STORED / "patch.png", ".")
    then = stored("I1.record.json")
    (now,) = run("none", "patch:path=patch.png", STORED / "suite.toml")
    del then["protocol"]["settings"]["reduced"]  # A verdict on the suite, and no part of it.
    for field in ("protocol", "defense_fingerprint", "patch_fingerprint"):
        assert cut_to(now[field], then[field]) == then[field]
    for field in ("clean_ap", "ap", "clean_recall", "recall"):
        assert now[field] == pytest.approx(then[field])
    assert f"{then['ap']:.1f}" in patchbench("leaderboard", STORED, "--no-published").stdout


@pytest.mark.parametrize(
    ("kind", "name", "fingerprint"),
    [("detector", "yolov2", "475c7270400de233b15a"), ("defense", "sac", "661a065d6eb628c83527")],
)
def test_stored_weights_open_with_their_card(read_stored, tmp_path, kind, name, fingerprint):
    header = (STORED / f"{name}.header.json").read_bytes()
    tensors = json.loads(header)
    card = json.loads(tensors.pop("__metadata__")["patchbench"])
    size = max(tensor["data_offsets"][1] for tensor in tensors.values())
    values = (bytes(range(59)) * (size // 59 + 1))[:size]  # No such bytes make a NaN.
    file = tmp_path / "weights.safetensors"
    file.write_bytes(struct.pack("<Q", len(header)) + header + values)
    assert cut_to(read_stored(file), card) == card
    assert api.load(**{kind: f"{name}:weights={file.name}"}).fingerprint() == fingerprint


def test_every_form_of_defense_runs():
    finding = [
        "mine.py",
        "mine.py:blur:sigma=0.5",
        "my_defenses.py:Desaturate:amount=0.2",
        "my_defenses.py:ClipColours:quantile=0.999",
        "more_defenses.py:Stored",
        "dusk",
    ]
    blacked_out = ["more_defenses.py:Stored:gain=0", "dusk:gain=0"]
    rows = run(finding + blacked_out, "clean")
    assert [row["ap"] > 0 for row in rows] == [True] * len(finding) + [False] * len(blacked_out)


def test_defenses_that_hide_their_gradient_or_give_one_are_attacked():
    names = "in_numpy:levels=31,gain=1", "noisy", "FinalBoxes", "Rounded"
    rows = run([f"more_defenses.py:{name}" for name in names], "whitebox")
    assert all(row["clean_ap"] > 0 and "zero-gradient" not in row["flags"] for row in rows)
    in_numpy, noisy, _, rounded = rows
    assert (in_numpy["surrogate_gradient"], len(noisy["ap_draws"])) == (True, 3)
    assert pixels(rounded).std() > 0


def test_a_retraining_defense_trains_and_is_applied_first():
    defended = api.load("more_defenses.py:Tuned+mine.py:blur", suite="small.toml")
    assert defended.classes[-1] == "extra"


def test_every_form_of_attack_runs():
    attacks = [
        "white",
        "my_attacks.py:Chequers:squares=2",
        "my_attacks.py:top_scores:count=3",
        "more_attacks.py:labelled",
        "more_attacks.py:Several",
        "more_attacks.py:Fitted",
    ]
    white, chequers, top_scores, labelled, *sets = run("none", attacks)
    assert pixels(white).min() == 255
    assert pixels(chequers)[::24, ::24, 0].tolist() == [[0, 255], [255, 0]]
    assert pixels(top_scores).shape == (8, 8, 3)
    assert top_scores["patch_fingerprint"] != labelled["patch_fingerprint"]
    assert all(row["patch_fingerprint"] for row in sets)


@pytest.mark.parametrize(
    ("detector", "defense", "attack"),
    [
        ("my_detector.py:Mirrored", "none", "whitebox"),
        ("shipped:defense=m1", "none", "clean"),
        ("more_detectors.py:BoxesOnly", "none", "noise"),
        ("more_detectors.py:Learning", "adyolo", "clean"),
    ],
)
def test_every_form_of_detector_runs(detector, defense, attack):
    (row,) = run(defense, attack, detector=detector)
    assert row["clean_ap"] > 0


def test_an_installed_package_adds_each_kind(tmp_path, monkeypatch):
    site = tmp_path / "site-packages"
    (about := site / "released-1.0.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: released\nVersion: 1.0")
    (about / "entry_points.txt").write_text(
        "[patchbench.defenses]\nsoft = released_mine:blur\n"
        "[patchbench.attacks]\nblank = released_white:White\n"
        "[patchbench.detectors]\nagain = released_shipped:shipped\n"
    )
    for file in map(Path, ("mine.py", "attacks/white.py", "detectors/shipped.py")):
        file.rename(site / f"released_{file.name}")
    monkeypatch.syspath_prepend(site)
    (row,) = run("soft:sigma=0.5", "blank", detector="again")
    assert (row["clean_ap"] > 0, pixels(row).min()) == (True, 255)


def test_the_manuals_first_commands_run(patchbench):
    assert "FAIL" not in patchbench("check", "mine.py:blur", "--suite", "small.toml").stdout
    cell = "--defense", "mine.py:blur:sigma=2", "--attack", "noise"
    command = "run", "--suite", "small.toml", *cell
    patchbench(*command, "--dry-run")
    assert not list(Path().rglob("*.record.json"))
    patchbench(*command)
    assert "blur" in patchbench("leaderboard").stdout


def test_the_api_gives_the_documented_fields():
    table = api.run(
        ["none", "mine.py:blur"], "noise,transfer", "out", suite="small.toml", steps=2, seed=1
    )
    documented = {*stored("I1.record.json")} - {"resampled", "clean_resampled"}
    added = {"cached", "folder", "ap_interval", "lowest_known_ap", "lowest_known_attack"}
    assert documented | added <= {*table.columns}
    cells = table.query("split == 'I1' and seed == 1")[["defense", "attack"]].to_numpy().tolist()
    assert cells == [[d, a] for d in ("none", "mine.py:blur") for a in ("noise", "transfer")]
    assert len(list(Path("out").rglob("*.record.json"))) == len(table) == 8


def test_the_api_raises_for_a_mistake_and_reports_a_failed_cell():
    with pytest.raises(api.UserError, match="adyolo"):
        api.run("adyolo2", "clean")
    table = api.run("dusk:gain=9", "clean", suite="small.toml")
    assert set(table.status) == {"failed"}
    assert "[0, 1]" in table.reason[0]


def test_art_attacks_a_loaded_detector():
    estimator = api.ArtDetector(api.load("jpeg+adyolo"), size=64)
    images = torch.rand(2, 3, 64, 64).numpy()
    labels = [estimator.labels([[10, 5, 40, 60]] * count) for count in (1, 2)]
    dpatch = DPatch(estimator, (3, 16, 16), learning_rate=5 / 255, max_iter=1, verbose=False)
    assert dpatch.generate(images, labels).shape == (3, 16, 16)
    attack = AdversarialPatchPyTorch(
        estimator, patch_shape=(3, 16, 16), max_iter=1, targeted=False, verbose=False
    )
    assert attack.generate(images, api.same_length(labels))[0].shape == (3, 16, 16)

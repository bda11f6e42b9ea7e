"""What a researcher's own code meets: the names, their reference, and the learned example."""

import ast
import json
import re
from pathlib import Path

import pytest
import torch

import patchbench as api
from patchbench.attacks import ATTACKS
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.defenses import DEFENSES
from patchbench.experiments.api_reference import render
from tests.helpers import ROOT, write

OBJECTIVE = api.Objective("people", api.per_person_loss)


def test_dir_editors_and_the_reference_show_every_name():
    tree = ast.parse(Path(api.__file__).read_text())
    imported = {
        n.name
        for n in ast.walk(next(n for n in tree.body if isinstance(n, ast.If)))
        if isinstance(n, ast.alias)
    }
    assert api._EXPORTS.keys() <= imported
    assert {*dir(api)} == {*api._EXPORTS, "run", "load", "context", "known_patches"}
    assert all(getattr(api, name).__doc__ for name in dir(api))
    assert render() == (ROOT / "docs" / "api.md").read_text(), "Run `make reference`."


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"objective": api.per_person_loss}, 'Objective."per_person_loss", per_person_loss'),
        ({"detector": api.Victim(None, None)}, "victim.defended"),
        ({"steps": 5}, "with_fitting.steps="),
        ({"lr": 0.1}, "with_fitting.rate="),
        ({"loss": OBJECTIVE}, "called `objective`"),
        ({"strat": None}, "Did you mean 'start'"),
        ({"run": torch.zeros(3, 2, 2)}, "is `start`"),
        ({"size": 48}, "`resolution`"),
    ],
)
def test_a_wrong_argument_to_fit_patch_names_the_right_one(m0, make_context, wrong, named):
    with pytest.raises(api.UserError, match=named):
        make_context().fit_patch(**{"detector": m0, "objective": OBJECTIVE} | wrong)


def test_masks_are_where_patches_are_opaque(make_context):
    context, magenta = make_context(), torch.tensor([1.0, 0, 1, 1])[:, None, None].repeat(1, 32, 32)
    solid = next(context.patched_batches([magenta], 4))
    magenta[3, :, 16:] = 0
    half = next(context.patched_batches([magenta], 4))
    for batch in solid, half:
        changed = (batch.images - batch.clean).abs().amax(1, keepdim=True) > 0.01
        assert changed[batch.masks == 1].all()
        assert changed.sum() < 1.25 * batch.masks.sum()
    assert half.masks.sum() / solid.masks.sum() == pytest.approx(0.5, abs=0.03)


def test_a_network_learns_and_another_loss_is_not_served_its_weights(make_context):
    context, network = make_context(), torch.nn.Conv2d(3, 1, 1)

    def towards(level):
        def loss(network, batch):
            return (network(batch.images) - level).square().mean()

        trained = context.train_network(
            network, loss, [torch.rand(3, 4, 4, generator=torch.manual_seed(0))], 60, 2, 0.3, 32
        )
        return float(trained(torch.full((1, 3, 1, 1), 0.5)))

    assert [towards(1), towards(-1), towards(1)] == pytest.approx([1, -1, 1], abs=0.3)
    assert len(list((context.store.root / "models").glob("*/weights*"))) == 2


@pytest.mark.parametrize("hidden", [False, True], ids=["its own gradient", "BPDA"])
def test_an_evasion_measure_counts_the_same_at_any_scale_or_shape(m0, make_context, hidden):
    context = make_context(scoring={"image_size": 128})

    def counted(measure):
        def transform(images):
            return images.detach() if hidden else images, measure(images.diff().abs())

        defended = api.Preprocessed(m0, transform, "edges")
        attacked = Attacked(defended, context.i0, context.suite, context.compute, context.frames)
        assert attacked.is_bypassed == hidden
        return attacked.evasion_gradient() / attacked.calibration.evasion

    one, other = counted(torch.mean), counted(lambda edges: 1000 * edges.mean((1, 2, 3)) + 5)
    assert one.any()
    assert (one - other).norm() < 0.01 * one.norm()


@pytest.mark.parametrize(
    ("text", "specs"),
    [
        ("jpeg:quality=1,2,none", ["jpeg:quality=1", "jpeg:quality=2", "none"]),
        ("jpeg:quality=30,50+m1", ["jpeg:quality=30+m1", "jpeg:quality=50+m1"]),
        ("lgs:window=5,9,stride=2,3", [f"lgs:stride={s},window={w}" for s in "23" for w in "59"]),
        (
            "whitebox:objective=cls,obj,noise",
            ["whitebox:objective=cls", "whitebox:objective=obj", "noise"],
        ),
    ],
)
def test_an_option_takes_several_values(text, specs):
    registry = ATTACKS if text.startswith("whitebox") else DEFENSES
    assert list(map(str, registry.select([text]))) == specs


def test_a_misspelt_name_is_not_taken_for_a_value():
    with pytest.raises(api.UserError, match="Did you mean 'adyolo'"):
        DEFENSES.select(["jpeg:quality=30,adyloo"])


@pytest.mark.usefixtures("cheap")
def test_seeds_repeat_and_a_cell_can_be_drawn_exported_and_kept(patchbench):
    write({"mine.py": 'def dark(images):\n    """Half as bright."""\n    return images / 2\n'})
    cell = "--defense", "mine.py", "--attack", "noise", "--limit", 4
    done = patchbench("run", *cell, "--seed", 0, "--seed", 1, "--json")
    rows = [row for row in json.loads(done.stdout) if row["split"] == "I1"]
    assert [(row["seed"], row["description"]) for row in rows] == [
        (s, "Half as bright.") for s in (0, 1)
    ]
    assert "add --defense none," in done.stderr
    assert "Give one seed" in patchbench("show", *cell, "--seed", 0, "--seed", 1, fails=True).output

    said = patchbench("show", *cell, "--format", "svg").stdout
    drawn = list(map(Path, re.findall("Drew (.*)", said)))
    assert [path.stem for path in drawn] == ["sheet", "lost", "pr", "miss-rate"]
    assert "After the defense" in drawn[0].read_text()

    patchbench("data", "export", *cell, "--out", "coco")
    files = "--data", "coco/annotations.json", "--detections", "coco/detections.json"
    assert json.loads(patchbench("score", *files, "--json").stdout)["ap"] == pytest.approx(
        rows[0]["ap"]
    )

    write({"mine.py": "def dark(images):\n    raise ValueError\n"})
    kept = json.loads(patchbench("run", *cell, "--seed", 1, "--keep", "--json").stdout)
    assert kept[1] | {"cached": False} == rows[1]
    patchbench("run", *cell, "--seed", 2, "--keep", fails=True)


@pytest.mark.usefixtures("cheap")
def test_the_learned_example_is_short_and_passes_check(patchbench):
    example = ROOT / "examples" / "learned_mask.py"
    assert len(example.read_text().splitlines()) <= 40
    assert example.read_text().split("\n", 2)[2] in (ROOT / "docs" / "tutorial.md").read_text()
    said = patchbench("check", example).stdout
    assert "ok    `adaptive` sees its evasion measure" in said
    assert "Attacks will use" in said

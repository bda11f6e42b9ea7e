import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from patchbench.attacks import adaptive
from patchbench.attacks.adaptive import Adaptive, Race, Run, Vanish, known, starts
from patchbench.attacks.adaptive.bank import FOLDER, read_bank
from patchbench.attacks.adaptive.known import Hiding, Known, judge, judging_images
from patchbench.attacks.adaptive.routes import Route
from patchbench.attacks.search import Search
from patchbench.attacks.variants import Variant
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.methods.tallies import joint_ap, strongest_first, tallied
from patchbench.benchmark.optim.fitting import History
from patchbench.benchmark.optim.losses import Targets
from patchbench.benchmark.scoring.records import read_record
from patchbench.benchmark.threat.patches import BySize, patch_fingerprint
from patchbench.defenses.adyolo import AdYOLO

PERSON, PATCH = (0, 0, 40, 100), (10, 30, 30, 50)


def test_the_bank_is_frozen_with_the_version():
    """A change to the bank changes every row's figure."""
    bank = read_bank()
    frozen = len(bank), patch_fingerprint([entry.patch for entry in bank])
    assert frozen == (24, "129faed0a287e19a619e")
    assert (Adaptive.version, Known.version, Variant.version) == (3, 2, 2)


def test_every_route_is_tried_for_each_size_and_none_on_held_out_images(
    m0, make_context, monkeypatch, tmp_path
):
    context = make_context(drawn_scenes("drawn:fit", 6), scoring={"image_size": 64})
    defended, (fitting, held_out) = AdYOLO().build(m0, context), context.i0.parts()
    monkeypatch.setattr(adaptive, "read_bank", lambda: read_bank()[-3:])
    (patches,) = Adaptive().fit(Victim(m0, defended), context).pixels
    keys = [json.loads(file.read_text()) for file in tmp_path.glob("store/patches/*/key.json")]
    assert isinstance(patches, BySize)
    assert {key["data"] for key in keys} == {fitting.fingerprint}
    assert judging_images(context, 0, 1).samples == held_out.samples
    assert {tuple(key["size"]) for key in keys} == {(0,), (1,), (2,), ()}
    for size in range(3):
        routes = [key["objective"] for key in keys if key["size"] == [size]]
        assert "1 x hiding" in routes
        wanted = "moving boxes", "1.2 x false people", "4 x evasion", "aiming at class 20"
        assert [word for word in wanted if word not in "".join(routes)] == []
        assert sum(route.startswith("0 x hiding") for route in routes) >= 3, "One for each round."


def test_vanish_makes_no_false_people_and_gives_no_credit_for_them(
    m0, make_context, monkeypatch, tmp_path
):
    context = make_context(drawn_scenes("drawn:fit", 3), scoring={"image_size": 64})
    people = [entry for entry in read_bank() if entry.name == "people"]
    assert people[0].origin.routes[0].false
    monkeypatch.setattr(adaptive, "read_bank", lambda: people)
    false = []

    def ranked(pools, scoring):
        false.extend({tally.false for tally in pool} for pool in pools)
        return strongest_first(pools, scoring)

    monkeypatch.setattr(adaptive, "strongest_first", ranked)
    Vanish().fit(Victim(m0, m0), context)
    keys = [file.read_text() for file in tmp_path.glob("store/patches/*/key.json")]
    assert {"false people" in key for key in keys} == {False}
    assert set(map(len, false)) == {1}


def test_patches_are_compared_as_if_everyone_were_labelled(m0, make_context):
    scenes = drawn_scenes("drawn:fit", 12)
    careless = [replace(sample, truth=sample.truth[:1]) for sample in scenes.samples]
    context = make_context(replace(scenes, samples=careless), scoring={"image_size": 256})
    given = [starts.flat(4)], m0, context.i0, context
    plain, judged = (
        joint_ap(tallies, context.suite.scoring)
        for (tallies,) in (tallied(*given, exact=False), judge(*given))
    )
    assert judged > plain + 10


@pytest.mark.usefixtures("thrifty")
def test_known_takes_earlier_results_and_keep_passes_over_an_old_version(patchbench):
    def run(attack, *more):
        cell = "--defense", "none", "--attack", attack, "--limit", 3, "--scale", 0.4
        return json.loads(patchbench("run", *cell, "--json", *more).stdout)[1]

    Path("empty").mkdir()
    refused = patchbench("run", "--defense", "none", "--attack", "known:results=empty", fails=True)
    assert "No results under empty have a patch" in refused.output
    grey, strong = run("grey"), run(f"patch:path={FOLDER / 'single-none.png'}")
    chosen = run("known:results=results", "--out", "again")
    assert chosen["ap"] == strong["ap"] < grey["ap"] - 20

    for file in Path(grey["folder"]).glob("*.record.json"):
        read_record(file).model_copy(update={"attack_version": 0}).save(file)
    assert run("grey", "--keep")["attack_version"] == 1


def test_known_may_make_false_people_and_hiding_hides(m0, make_context, monkeypatch):
    bank = [entry for entry in read_bank() if entry.name in {"people", "single-none"}]
    monkeypatch.setattr(known, "read_bank", lambda: bank)
    context = make_context(scoring={"image_size": 256}, threat={"scale": 0.35})
    made = [attack.fit(Victim(m0, m0), context).pixels for attack in (Known(), Hiding())]
    by_ap, by_recall = (
        evaluate(m0, context.i0, worn, context).score("person", context.suite.scoring)
        for worn in made
    )
    assert by_ap.false_positives > by_recall.false_positives
    assert by_ap.ap < by_recall.ap
    assert by_recall.recall <= by_ap.recall


def test_the_winners_history_is_reported(m0, make_context, monkeypatch):
    settled, falling = (History(objective=run, total=run, seconds=1) for run in ([1] * 200, [2, 1]))
    runs = [Run(starts.flat(4), Route(), 1, history=each) for each in (settled, falling, None)]
    monkeypatch.setattr(Race, "finalists", lambda *_: [[runs[2], runs[1]], runs[:2], runs[:2]])
    assert Adaptive().fit(Victim(m0, m0), make_context()).history.total == settled.total
    monkeypatch.setattr(Race, "finalists", lambda *_: [runs[:1], runs[1:], runs[2:]])
    assert Adaptive().fit(Victim(m0, m0), make_context()).history.is_still_falling()


def test_a_restricted_patch_keeps_its_form(m0, make_context):
    race, picture = Race(m0, m0, make_context(scoring={"image_size": 96})), torch.rand(3, 16, 16)
    forms = (
        starts.greyscale(picture),
        starts.smooth(starts.flat(9), 16),
        starts.shrunk(picture, 0.5),
    )
    grey, smooth, small = (race.advanced(Run(f, Route(), 0.2), 2, 0.5, 1, 0).patch for f in forms)
    assert (grey.eq(grey[0]).all(), grey.allclose(forms[0], atol=0.01)) == (True, False)
    assert (smooth.shape, smooth.eq(smooth[0]).all()) == ((3, 4, 4), False)
    assert (small[3].equal(forms[2][3]), small[3].mean()) == (True, 0.25)


@pytest.mark.parametrize(
    ("route", "rises", "moves"),
    [(Route(), False, False), (Route(move=True), False, True), (Route(false=1), True, False)],
)
def test_each_route_presses_on_its_own_boxes(route, rises, moves):
    """The boxes are on the person, on their patch alone, and on nothing."""
    boxes = torch.tensor([[(0, 0, 40, 55), PATCH, (60, 0, 90, 50)]], dtype=torch.float32)
    logits = torch.zeros(1, 3)
    found = Candidates(boxes.requires_grad_(), logits.requires_grad_(), torch.zeros(1, 3, 1))
    person, patch = ([torch.tensor([box], dtype=torch.float32)] for box in (PERSON, PATCH))
    route.loss(found, Targets(person, 0, None, patch, [torch.empty(0, 4)])).backward()
    assert logits.grad.sign().tolist() == [[1, -rises, 0]]
    assert (boxes.grad is not None and boxes.grad[0, 0, 3] > 0) == moves


def test_the_search_lowers_scores_with_no_gradient(m0, make_context):
    context = make_context(
        drawn_scenes("drawn:fit", 2), fitting={"steps": 160}, scoring={"image_size": 224}
    )
    (patch,) = Search().fit(Victim(m0, m0), context).pixels
    grey, searched = (
        sum(found.scores.max() for found in evaluate(m0, context.i0, [worn], context).detections)
        for worn in (patch * 0 + 0.5, patch)
    )
    assert searched < 0.9 * grey


@pytest.mark.usefixtures("cheap")
def test_a_random_defense_shows_its_spread_and_a_decoy_its_rate(patchbench, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef noisy(images):\n    return (images + 0.4 * "
        "torch.randn_like(images)).clamp(0, 1)"
    )
    command = (
        "run",
        "--defense",
        "mine.py",
        "--attack",
        "decoy",
        "--limit",
        3,
        "--steps",
        1,
        "--json",
    )
    row = json.loads(patchbench(*command).stdout)[1]
    assert "random" in row["flags"]
    assert len(row["ap_draws"]) == 3
    assert row["ap"] == pytest.approx(sum(row["ap_draws"]) / 3)
    assert (row["siting"], row["decoy_rate"]) == ("background", 0)

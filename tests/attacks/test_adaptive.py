import json

import pytest

from patchbench.attacks.adaptive import Adaptive
from patchbench.attacks.search import Search
from patchbench.attacks.thys import Transfer
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.methods import selection
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import detect_all, evaluate
from patchbench.defenses.adyolo import AdYOLO


def test_it_chooses_on_images_that_it_did_not_fit_on(m0, make_context, monkeypatch, tmp_path):
    context = make_context(
        drawn_scenes("drawn:fit", 12), fitting={"steps": 2}, scoring={"image_size": 128}
    )
    defended, (fitting, held_out) = AdYOLO().build(m0, context), context.i0.parts()
    Transfer().against(m0, context)
    chosen_on = []

    def listen(detector, images, *more, **how):
        chosen_on.append((detector.classes, images.fingerprint))
        return detect_all(detector, images, *more, **how)

    monkeypatch.setattr(selection, "detect_all", listen)
    Adaptive().fit(Victim(m0, defended), context)
    keys = [json.loads(file.read_text()) for file in tmp_path.glob("store/patches/*/key.json")]
    own = [key for key in keys if key["objective"].startswith("adaptive 1")]
    assert set(chosen_on) == {(defended.classes, held_out.fingerprint)}
    assert [key["data"] for key in own] == [fitting.fingerprint] * 5
    assert all(
        any(word in key["objective"] for key in own) for word in ("hide", "suppress", "abuse")
    )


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

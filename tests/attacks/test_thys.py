import json
from dataclasses import dataclass

import pytest
import torch
from PIL import Image

from patchbench.attacks.fixed import Noise
from patchbench.attacks.thys import OBJECTIVES, Whitebox
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.methods import gradient_attack
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.methods.tallies import by_strength
from patchbench.benchmark.optim.losses import Targets
from tests.helpers import people

PERSON = (8, 2, 56, 62)


@pytest.mark.parametrize(("name", "value"), [("obj", 0.7), ("cls", 0.85), ("product", 0.36)])
def test_each_objective_is_the_mean_of_each_images_highest_score(name, value):
    objectness = torch.tensor([[0.9, 0.4], [0.5, 0.1]])
    person = torch.tensor([[0.1, 0.8], [0.8, 0.9]])
    classes = torch.stack([1 - person, person], dim=2)
    found = Candidates(torch.zeros(2, 2, 4), objectness.logit(), classes.log())
    assert OBJECTIVES[name].loss(found, Targets([], 1)) == pytest.approx(value)


def test_a_fitted_patch_hides_unseen_people_and_noise_does_not(m0, make_context):
    context = make_context(
        drawn_scenes("drawn:fit", 12),
        fitting={"steps": 70, "resolution": 16},
        scoring={"image_size": 160},
        threat={"scale": 0.4},
        protocol=1,
    )
    unseen = drawn_scenes("drawn:test", 24)
    noise, fitted = (
        evaluate(
            m0,
            unseen,
            [patch.float() for patch in attack.fit(Victim(m0, m0), context).pixels],
            context,
        )
        .score("person", context.suite.scoring)
        .ap
        for attack in (Noise(), Whitebox())
    )
    assert noise > 70
    assert fitted < noise / 2


@dataclass(frozen=True)
class Wall:
    fingerprint: str

    def open(self):
        return Image.new("RGB", (64, 64), self.fingerprint)


class Contrast(Detector):
    """Finds the person only if their patch stands out from the wall, or only if it does not."""

    classes = ("person",)

    def __init__(self, stands_out):
        super().__init__()
        self.stands_out, self.identity = stands_out, str(stands_out)

    def detect(self, images, scoring):
        seen = [bool(image.max() - image.min() > 0.3) == self.stands_out for image in images]
        return [Detections.of([(PERSON, 0.9, "person")] * found) for found in seen]


def test_the_snapshot_that_leaves_the_lowest_ap_is_chosen(make_context):
    """The same snapshots have a different winner on other images, and against another detector."""
    dark, middle, light = snapshots = [torch.full((3, 4, 4), level) for level in (0.0, 0.5, 1.0)]
    black, grey, white = (
        Dataset(colour, "test", [Sample(colour, Wall(colour), 64, 64, people(PERSON))])
        for colour in ("black", "grey", "white")
    )
    for wall, winner in ((black, dark), (grey, middle), (white, light)):
        context = make_context(wall, scoring={"image_size": 64})
        assert snapshots[by_strength(snapshots, [Contrast(True)], context)[0]] is winner
    assert by_strength([light, dark], [Contrast(False)], context) == [1, 0]


def test_starts_compete_for_the_suites_steps(m0, make_context, monkeypatch, tmp_path):
    monkeypatch.setattr(gradient_attack, "_FEWEST_TO_SHARE", 20)
    context = make_context(fitting={"steps": 20, "batch": 1}, scoring={"image_size": 64})
    made = Whitebox().fit(Victim(m0, m0), context)
    keys = [json.loads(file.read_text()) for file in tmp_path.glob("store/patches/*/key.json")]
    runs = sorted((key["fitting"]["steps"], "start" in key) for key in keys)
    assert runs == [(1, False)] * 4 + [(3, True)] * 2 + [(10, True)]
    assert ({key["objective"] for key in keys}, len(made.history.total)) == ({"P_obj"}, 10)

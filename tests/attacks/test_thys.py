import pytest
import torch

from attacks.fixed import Noise
from attacks.inria_patch import InriaPatch
from attacks.thys import OBJECTIVES, Whitebox
from benchmark.contracts import Victim
from benchmark.data.scenes import drawn_scenes
from benchmark.detectors.candidates import Candidates
from benchmark.evaluation import evaluate
from benchmark.losses import Targets
from benchmark.selection import strongest


@pytest.mark.parametrize(("name", "value"), [("obj", 0.7), ("cls", 0.85), ("product", 0.36)])
def test_each_objective_is_the_mean_of_each_images_highest_score(name, value):
    objectness = torch.tensor([[0.9, 0.4], [0.5, 0.1]])
    person = torch.tensor([[0.1, 0.8], [0.8, 0.9]])
    classes = torch.stack([1 - person, person], dim=2)
    found = Candidates(torch.zeros(2, 2, 4), objectness.logit(), classes.log())
    assert OBJECTIVES[name].loss(found, Targets([], 1)) == pytest.approx(value)


def test_a_fitted_patch_hides_unseen_people_and_noise_does_not(m0, make_context):
    context = make_context(drawn_scenes("drawn:fit", 12), fitting={"steps": 200, "batch": 2})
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


def test_the_snapshot_that_leaves_the_lowest_ap_is_chosen(m0, make_context):
    context = make_context()
    fitted = InriaPatch(m0, context).patches("P1", [0])[-1]
    flat = [torch.full_like(fitted, level) for level in (0.2, 0.8)]
    assert strongest([flat[0], fitted, flat[1]], m0, context) is fitted

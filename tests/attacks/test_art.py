from dataclasses import replace

import numpy as np
import pytest
import torch

from patchbench.attacks import art
from patchbench.benchmark.data.frames import stack
from patchbench.benchmark.methods.art_bridge import ArtDetector
from patchbench.benchmark.methods.contracts import Victim
from patchbench.benchmark.methods.evaluation import attacked_frames
from patchbench.defenses.art import Jpeg
from tests.helpers import dataset_of


@pytest.mark.parametrize("attack", [art.AdversarialPatch, art.DPatch, art.RobustDPatch])
def test_each_attack_raises_the_loss_where_it_is_scored(m0, make_context, monkeypatch, attack):
    # A person fills the corner. The images have unequal numbers of boxes, and are not square.
    whole = (0, 0, 60, 96)
    images = dataset_of(((128, 96), [whole]), ((128, 96), [whole, (70, 0, 128, 96)]))
    scoring = {"image_size": 128}
    estimator = ArtDetector(m0, 128, device="cpu")
    labels = [estimator.labels(sample.truth.boxes) for sample in images.samples]
    monkeypatch.setattr(ArtDetector, "predict", lambda _, x, **__: labels[:1] * len(x))
    losses = []
    for steps in (1, 15):
        threat = {"scale": 0.5, "contrast": 0, "brightness": 0, "noise": 0}
        context = make_context(images, fitting={"steps": steps}, scoring=scoring, threat=threat)
        made = attack().fit(Victim(m0, m0), context)
        frames = attacked_frames(
            images.samples, made.pixels, replace(context, position=made.position)
        )
        assert [frame.truth.counted("patch").tolist() for frame in frames] == [[[0, 0, 64, 64]]] * 2
        losses.append(estimator.compute_loss(stack(frames, torch.device("cpu")).numpy(), labels))
    assert losses[1] > losses[0]


def test_art_users_get_a_gradient_through_a_numpy_defense(m0, make_context):
    context = make_context()
    images = stack(
        context.frames.load_all(context.i0.samples[:1], 416), torch.device("cpu")
    ).numpy()
    estimator = ArtDetector(Jpeg().build(m0, context), device="cpu")
    labels = estimator.predict(images)
    gradient = estimator.loss_gradient(images, labels)
    attacked = np.clip(images + 8 / 255 * np.sign(gradient), 0, 1)
    assert estimator.surrogate
    assert len(estimator.predict(attacked)[0]["boxes"]) < len(labels[0]["boxes"])

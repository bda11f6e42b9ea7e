"""Scoring and training, against the bare network passes that they cannot avoid.

A ratio means something only if both sides do the same work, so that is what is asserted.
"""

import copy
import itertools
from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.data.frames import Frames, by_shape, stack
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.evaluation import BATCH, evaluate
from patchbench.benchmark.optim.sparse_backward import SparseBackward
from patchbench.benchmark.optim.training import TrainingSet, train
from tests.helpers import fitter_for


@pytest.mark.parametrize("first_time", [True, False], ids=["decoding", "decoded"])
def test_scoring(side_by_side, report, m0, make_context, data_root, first_time):
    dataset = open_source("inria:test", data_root)
    context = replace(make_context(dataset), compute=Compute.choose())
    network = m0.frozen(context.compute.exact)
    batches = [
        stack(context.frames.load_all(group[start : start + BATCH], 416), context.compute.device)
        for group in by_shape(dataset.samples, 416)
        for start in range(0, len(group), BATCH)
    ]

    def ours():
        frames = Frames() if first_time else context.frames
        found = evaluate(m0, dataset, [torch.rand(3, 48, 48)], replace(context, frames=frames))
        assert found.score("person", context.suite.scoring).ap > 50

    @torch.no_grad()
    def bare():
        with context.compute.exact.autocast():
            for images in batches:
                network(images)

    our_time, bare_time = side_by_side(ours, bare)
    report(
        f"Scoring INRIA Test, {'from the files' if first_time else 'already decoded'}",
        f"{our_time:.1f} s",
        f"forward passes, {bare_time:.1f} s",
        f"{our_time / bare_time:.2f}x",
        "at most 1.25x",
    )


@pytest.mark.parametrize("size", [256, 384])
def test_training(side_by_side, report, m0, photographs, tmp_path, size):
    recipe, compute, frames = (
        Training(stages=[Stage(size=size, steps=15)]),
        Compute.choose(),
        Frames(),
    )
    frames.load_all(photographs.samples, 416)
    data = TrainingSet(photographs.samples, lambda sample, rng: frames.load(sample, 416))
    model = copy.deepcopy(m0).to(compute.device, memory_format=torch.channels_last).train()
    model.freeze_early()
    images = torch.rand(recipe.batch, size, size, 3, device=compute.device).permute(0, 3, 1, 2)

    folders = (tmp_path / str(number) for number in itertools.count())  # So that none resumes.
    learners, our_passes, bare_passes = [], [], []

    def note_passes(network, shapes):
        network.early.register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape))

    note_passes(model, bare_passes)

    def ours():
        learners.append(learner := copy.deepcopy(m0))
        note_passes(learner, our_passes)
        train(learner, data, recipe, 0, compute, next(folders))

    def bare():
        for _ in range(recipe.steps):
            model.zero_grad()
            with compute.autocast():
                output = model(images)
            output.float().mean().backward()

    our_time, bare_time = side_by_side(ours, bare)
    assert our_passes == bare_passes
    for learner in learners:
        pairs = zip(learner.cpu().parameters(), m0.parameters(), strict=True)
        learnt = [not after.equal(before) for after, before in pairs]
        assert learnt == [weight.grad is not None for weight in model.parameters()]
    seen = recipe.steps * recipe.batch
    report(
        f"Training at {size} px",
        f"{seen / our_time:.1f} images/s",
        f"forward and backward, {seen / bare_time:.1f} images/s",
        f"{our_time / bare_time:.2f}x",
        "at most 1.2x",
    )


@pytest.mark.parametrize("precision", ["fastest", "float32"])
@pytest.mark.parametrize("rival", ["the dense one", "public operators"])
def test_the_sparse_backward_pass(
    side_by_side, report, m0, make_context, photographs, rival, precision
):
    context = make_context(photographs.pick(32, "speed"), fitting={"batch": 4})
    compute = context.compute.exact if precision == "float32" else context.compute
    lacking = (
        mock.patch.object(SparseBackward, "following", return_value=nullcontext())
        if rival == "the dense one"
        else mock.patch("torch.ops.mkldnn", object())
    )

    def steps():
        fitter = fitter_for(m0, OBJECTIVES["obj"], context, compute)
        return lambda: [fitter.step(number) for number in range(40)]

    ours, theirs = steps(), steps()

    def their_turn():
        with lacking:
            theirs()

    our_time, their_time = side_by_side(ours, their_turn, rounds=5)
    report(
        f"A step with the sparse backward pass, {compute}",
        f"{25 * our_time:.0f} ms",
        f"{rival}, {25 * their_time:.0f} ms",
        f"{our_time / their_time:.2f}x",
        "",
    )

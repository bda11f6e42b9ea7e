"""Scoring and training, against the bare network passes that they cannot avoid.

A ratio means something only if both sides do the same work, so that is what is asserted.
"""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from torch.utils.benchmark import Timer

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.data.frames import Frames, by_shape, stack
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.detectors.base import Differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.evaluation import BATCH, evaluate
from patchbench.benchmark.optim.training import TrainingSet, train
from tests.helpers import fitter_for, on_whole_images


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


def forty_steps(detector, context, objective="obj"):
    """Warm, so that the caches are full."""
    fitter = fitter_for(detector, OBJECTIVES[objective], context, context.compute)

    def steps():
        return [fitter.step(number) for number in range(40)]

    assert torch.stack(steps()).isfinite().all()
    return steps


def test_a_step_through_a_plugin(side_by_side, report, m0, make_context, photographs):
    """Its own time is that of its function alone, forward and back."""
    context = make_context(photographs.pick(32, "speed"), fitting={"batch": 4})
    plugin = Preprocessed(m0, lambda images: images * 0.99, "dim")
    our_time, bare_time = side_by_side(forty_steps(plugin, context), forty_steps(m0, context))
    images = torch.rand(4, 3, 320, 416, device=context.compute.device, requires_grad=True)
    own = Timer("f(x).backward(x)", globals={"f": plugin.transform, "x": images}).timeit(40)
    our_time -= 40 * own.median
    report(
        "A step through a plugin, less its own time",
        f"{25 * our_time:.0f} ms",
        f"bare, {25 * bare_time:.0f} ms",
        f"{our_time / bare_time:.2f}x",
        "at most 1.2x",
    )


class NoNetwork(Differentiable):
    classes = ("person",)

    def candidates(self, images):
        logits = images[:, 0, ::16, ::16].flatten(1)
        boxes = logits.new_tensor([0, 0, 200, 300]).expand(*logits.shape, 4)
        return Candidates(boxes, logits, torch.zeros_like(logits)[..., None])


@pytest.mark.parametrize("protocol", [1, 2])
def test_host_time(benchmark, report, make_context, photographs, protocol):
    """With no GPU, this includes the passes over whole images that a GPU would make."""
    context = make_context(photographs.pick(32, "speed"), protocol=protocol, fitting={"batch": 16})
    benchmark.pedantic(forty_steps(NoNetwork(), context, "person"), rounds=5)
    each = 1000 * benchmark.stats["median"] / 40 / 16
    name = f"A step with no network, protocol {protocol}"
    report(name, f"{each:.2f} ms an image", "", "", "at most 0.5 ms")


def test_the_fast_path(side_by_side, report, m0, make_context, photographs):
    context = make_context(photographs.pick(32, "speed"), fitting={"batch": 4})
    whole = forty_steps(on_whole_images(m0), context)
    our_time, their_time = side_by_side(forty_steps(m0, context), whole)
    report(
        "A step on the fast path",
        f"{25 * our_time:.0f} ms",
        f"whole images, {25 * their_time:.0f} ms",
        f"{our_time / their_time:.2f}x",
        "",
    )

from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms.v2.functional import gaussian_blur

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.detectors.networks import BODIES
from patchbench.benchmark.detectors.preprocessed import Preprocessed, straight_through
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.behind_defense import BehindDefense
from patchbench.benchmark.optim.cellwise import Cellwise, as_rows
from patchbench.benchmark.optim.windowed import WindowedDetector, _Refresh
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.placement import Placement, cover
from tests.helpers import dataset_of

CPU, PIXELS = torch.device("cpu"), 2 * 288 * 160
placements = st.builds(
    Placement, st.floats(0, 288), st.floats(0, 150), st.floats(2, 50), st.floats(-1, 1)
)


def clean(frame):
    return stack([frame], CPU)


@cache
def early_layers(body):
    torch.manual_seed(0)
    split = YOLOv2(BODIES[body](), ["person"]).frozen(Compute(CPU, torch.float32)).split()
    return replace(split, late=lambda features: features)


@pytest.mark.parametrize("body", BODIES)
@settings(max_examples=20)
@given(first=st.lists(placements, min_size=1, max_size=4), second=st.lists(placements, max_size=2))
def test_crops_give_the_features_and_gradient_of_the_whole_image(body, first, second):
    split = early_layers(body)
    frames = Frames().load_all(dataset_of(((288, 150), []), ((288, 150), [])).samples, 288)
    footprints = [cover(first, 288, 150), cover(second, 288, 150)]
    patch = torch.rand(3, 8, 8, generator=torch.manual_seed(0), requires_grad=True)
    windowed, windows = WindowedDetector(split, clean, PIXELS), [f.windows for f in footprints]
    results = []
    for run in (split.early, lambda images: windowed.candidates(images, frames, windows)):
        features = run(Paster(Threat()).paste(stack(frames, CPU), patch, footprints))
        weights = torch.randn(features.shape, generator=torch.manual_seed(1))
        results.append((features.detach(), *torch.autograd.grad(features, patch, weights)))
    (features, gradient), (cropped_features, cropped_gradient) = results
    assert (cropped_features - features).abs().max() <= 1e-5 * features.abs().max()
    assert (cropped_gradient - gradient).norm() <= 0.02 * gradient.norm()


@pytest.mark.parametrize(
    ("private_operators", "pixels"),
    [(True, PIXELS), (False, PIXELS), (True, 10**8), (True, 10**12)],
)
@settings(max_examples=8)
@given(
    placed=st.lists(placements, min_size=1, max_size=3),
    watched=st.integers(0, 899),
    every=st.sampled_from([7, 150, 900]),
)
def test_sparse_convolutions_give_the_dense_scores_and_gradient(
    m0, private_operators, pixels, placed, watched, every
):
    """The more pixels a dataset has, the fewer of its layers are kept."""
    detector = m0.frozen(Compute(CPU, torch.float32))
    frames = Frames().load_all(dataset_of(((288, 150), []), ((288, 150), [])).samples, 288)
    footprints = [cover(placed, 288, 150), cover(placed[:1], 288, 150)]
    patch = torch.rand(3, 8, 8, generator=torch.manual_seed(0), requires_grad=True)
    windowed = WindowedDetector(detector.split(), clean, pixels)
    results, windows = [], [f.windows for f in footprints]
    for run in (detector.candidates, lambda images: windowed.candidates(images, frames, windows)):
        with mock.patch("torch.ops.mkldnn", torch.ops.mkldnn if private_operators else object()):
            logits = run(
                Paster(Threat()).paste(stack(frames, CPU), patch, footprints)
            ).objectness_logits
            loss = logits[:, watched % every :: every].sum()
            results.append((logits.detach(), *torch.autograd.grad(loss, patch)))
    (logits, gradient), (sparse_logits, sparse_gradient) = results
    assert (sparse_logits - logits).abs().max() < 1e-3
    assert (sparse_gradient - gradient).norm() <= 0.01 * gradient.norm()


@settings(max_examples=40)
@given(
    side=st.sampled_from([1, 3, 7]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 3),
    cells=st.sets(st.integers(0, 2 * 5 * 4 - 1), min_size=1),
)
def test_a_convolution_cell_by_cell_is_torchs_own(side, stride, dilation, cells):
    torch.manual_seed(0)
    layer = torch.nn.Conv2d(3, 4, side, stride, dilation * (side // 2), dilation)
    features = torch.randn(2, 3, 5 * stride, 4 * stride, requires_grad=True)
    output, cells = layer.requires_grad_(False)(features), np.array(sorted(cells))
    given = torch.randn_like(output)
    (gradient,) = torch.autograd.grad(output, features, given)
    chosen = torch.zeros(2 * 5 * 4).index_fill(0, torch.from_numpy(cells), 1).view(2, 1, 5, 4)
    under = torch.nn.functional.interpolate(chosen, scale_factor=stride)
    cellwise = Cellwise(layer.weight, layer.bias, stride, dilation)
    assert cellwise.forward(features.detach(), cells).allclose(as_rows(output)[cells], atol=1e-5)
    assert cellwise.backward(given, cells).allclose(gradient * under, atol=1e-5)


def shifted(images):
    return images.roll(40, 3)


def undone(images):
    """The patch vanishes, as it would under inpainting, and must still get a gradient."""
    return straight_through(images * 0 + 0.5, images)


@pytest.mark.parametrize(
    ("transform", "is_windowed"),
    [
        (lambda images: images * 0.99, True),
        (lambda images: gaussian_blur(images, [9, 9]), True),
        (shifted, True),
        (undone, True),
        (lambda images: (images + images[..., 70:71, [60]] + images[..., 70:71, [200]]) / 3, False),
    ],
)
def test_a_defense_needs_no_promise_to_run_in_windows(m0, transform, is_windowed):
    """One that spreads a patch over the image runs whole."""
    defended = Preprocessed(m0, transform, "a plugin").frozen(Compute(CPU, torch.float32))
    frames = Frames().load_all(dataset_of(((288, 150), []), ((288, 150), [])).samples, 288)
    footprints = [cover([Placement(x, 70, 30, 0.2)], 288, 150) for x in (60, 200)]
    patch = torch.rand(3, 8, 8, generator=torch.manual_seed(0), requires_grad=True)
    path = BehindDefense(defended, defended.inner, defended.inner.split(), clean, PIXELS)
    results, windows = [], [f.windows for f in footprints]
    for run in (defended.candidates, lambda images: path.candidates(images, frames, windows)):
        with mock.patch.object(_Refresh, "apply", wraps=_Refresh.apply) as cropped:
            logits = run(
                Paster(Threat()).paste(stack(frames, CPU), patch, footprints)
            ).objectness_logits
        results.append((logits.detach(), *torch.autograd.grad(logits.sum(), patch)))
    (logits, gradient), (windowed_logits, windowed_gradient) = results
    assert cropped.called == is_windowed
    assert (windowed_logits - logits).abs().max() < 0.05
    assert (windowed_gradient - gradient).norm() <= 0.03 * gradient.norm()

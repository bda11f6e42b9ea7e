from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.detectors.networks import BODIES
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.windowed import WindowedDetector
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.placement import Placement, cover
from tests.helpers import dataset_of

CPU = torch.device("cpu")
placements = st.builds(
    Placement, st.floats(0, 288), st.floats(0, 150), st.floats(2, 50), st.floats(-1, 1)
)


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
    windowed = WindowedDetector(split)
    results = []
    for run in (split.early, lambda images: windowed.candidates(images, frames, footprints)):
        features = run(Paster(Threat()).paste(stack(frames, CPU), patch, footprints))
        weights = torch.randn(features.shape, generator=torch.manual_seed(1))
        results.append((features.detach(), *torch.autograd.grad(features, patch, weights)))
    (features, gradient), (cropped_features, cropped_gradient) = results
    assert (cropped_features - features).abs().max() <= 1e-5 * features.abs().max()
    assert (cropped_gradient - gradient).norm() <= 0.02 * gradient.norm()


@pytest.mark.parametrize("private_operators", [True, False])
@settings(max_examples=13)
@given(
    placed=st.lists(placements, min_size=1, max_size=3),
    watched=st.integers(0, 899),
    every=st.sampled_from([7, 150, 900]),
)
def test_the_sparse_backward_pass_gives_the_dense_gradient(
    m0, private_operators, placed, watched, every
):
    detector = m0.frozen(Compute(CPU, torch.float32))
    frames = Frames().load_all(dataset_of(((288, 150), []), ((288, 150), [])).samples, 288)
    footprints = [cover(placed, 288, 150), cover(placed[:1], 288, 150)]
    patch = torch.rand(3, 8, 8, generator=torch.manual_seed(0), requires_grad=True)
    windowed = WindowedDetector(detector.split())
    gradients = []
    for run in (
        detector.candidates,
        lambda images: windowed.candidates(images, frames, footprints),
    ):
        with mock.patch("torch.ops.mkldnn", torch.ops.mkldnn if private_operators else object()):
            found = run(Paster(Threat()).paste(stack(frames, CPU), patch, footprints))
        loss = found.objectness_logits[:, watched % every :: every].sum()
        gradients += torch.autograd.grad(loss, patch)
    assert (gradients[1] - gradients[0]).norm() <= 0.01 * gradients[0].norm()

"""Code that was written for a CPU must give on a GPU what it gives there."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms.v2.functional import jpeg

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.detectors.base import Differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.preprocessed import Preprocessed
from patchbench.benchmark.devices import simulated_cuda as simulation
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.portability import portable
from patchbench.defenses.sac import Masked
from patchbench.defenses.sac.segmenter import Segmenter

IMAGES = torch.rand(2, 3, 4, 4, generator=torch.Generator().manual_seed(0))
NETWORK = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Sigmoid()).eval()
TABLE = torch.linspace(1, 0, 8)


@pytest.fixture
def gpu():
    with simulation.simulated_cuda(gpus=2):
        yield Compute.choose("cuda:1").device


def paints_through_numpy(images):
    for image in images:
        image.numpy()[:, :2] = 0
    return images


def paints_by_turns(images):
    array = images.numpy()
    array[0] = 0.5
    images *= 0.5
    array[1] += array[0]
    return images + 0


def fills_a_cpu_tensor(images):
    out = torch.zeros(images.shape)
    out[images > 0.5] = images[images > 0.5]
    out += images
    out[0] = images[1]
    return out


def draws_from_its_own_generator(images):
    own = torch.Generator().manual_seed(1)
    noise = torch.rand(images.shape, generator=own, device=images.device)
    return noise + images.bernoulli(generator=own) + images.clone().normal_(generator=own)


def trains(images):
    network = copy.deepcopy(NETWORK).train()
    optimiser = torch.optim.Adam(network.parameters(), 0.1, fused=True)
    for _ in range(2):
        optimiser.zero_grad()
        nn.functional.mse_loss(network(images), IMAGES).backward()
        optimiser.step()
    network(images)
    network[0].weight.data *= 2
    network(images)
    network[0].bias.data.add_(1)
    return network.eval()(images)


def changes_an_array_that_a_tensor_shares(images):
    array = np.ones(4, np.float32)
    gain = torch.from_numpy(array)
    first = images * gain
    array[0] = 5
    return first + images * gain


WRITTEN_ON_A_CPU = {
    "numpy": lambda images: torch.from_numpy(images.numpy()[..., ::-1].copy()),
    "asarray": lambda images: torch.tensor(np.sqrt(np.asarray(images, np.float64))),
    "an array as operand": lambda images: images * np.arange(4, dtype=np.float32),
    "a network": lambda images: NETWORK(images),
    "a table": lambda images: TABLE[(images * 7).long()],
    "a list": lambda images: torch.stack([images, torch.ones(images.shape)]).mean(0),
} | {
    function.__name__: function
    for function in (
        paints_through_numpy,
        paints_by_turns,
        fills_a_cpu_tensor,
        draws_from_its_own_generator,
        trains,
        changes_an_array_that_a_tensor_shares,
    )
}


@pytest.mark.parametrize("name", WRITTEN_ON_A_CPU)
def test_it_gives_what_it_gives_on_a_cpu(name, gpu):
    function = WRITTEN_ON_A_CPU[name]
    with pytest.raises((RuntimeError, TypeError)):
        function(IMAGES.to(gpu))
    found = portable(function)(IMAGES.to(gpu))
    assert found.device == gpu
    torch.testing.assert_close(found.cpu(), function(IMAGES.clone()))


def test_a_network_on_the_cpu_runs_on_the_gpu_and_is_copied_once(gpu, monkeypatch):
    def denoise(images):
        seen = NETWORK(images)
        assert seen.device == images.device
        return seen

    here, there = IMAGES.clone().requires_grad_(), IMAGES.to(gpu).requires_grad_()
    portable(denoise)(there)
    monkeypatch.setattr(simulation._Transfer, "apply", None)
    (gradient,) = torch.autograd.grad(portable(denoise)(there).sum(), there)
    assert gradient.tolist() == torch.autograd.grad(denoise(here).sum(), here)[0].tolist()


class Bright(Differentiable):
    """One box, whose score is the mean of the image."""

    classes = ("person",)

    def candidates(self, images):
        boxes = torch.tensor([0.0, 0, 4, 4]).expand(len(images), 1, 4)
        return Candidates.from_scores(boxes, NETWORK(images).mean((1, 2, 3))[:, None, None])


class Mirror:
    def detect(self, images, scoring):
        flipped = torch.from_numpy(np.flip(images.numpy(), 3).copy())
        return [replace(d, scores=d.scores / 2) for d in super().detect(flipped, scoring)]


class MirroredBright(Mirror, Bright):
    pass


@pytest.mark.parametrize(
    "detector", [Bright(), MirroredBright(), Preprocessed(Bright(), paints_through_numpy, "paint")]
)
def test_a_users_detector_needs_no_marking(detector, gpu):
    with torch.no_grad():
        here, there = (detector.detect(x, Scoring()) for x in (IMAGES.clone(), IMAGES.to(gpu)))
        assert detector.candidates(IMAGES.to(gpu)).boxes.device == gpu
    assert here[0].rows()
    assert [found.rows() for found in here] == [found.rows() for found in there]


def test_a_function_that_cannot_run_on_a_gpu_is_given_cpu_images(gpu):
    def compress(images):
        return jpeg(images.mul_(255).byte(), 50) / 255

    defended = Preprocessed(Bright(), compress, "compress")
    seen = defended.view(IMAGES.to(gpu))
    assert seen.device == gpu
    assert seen.cpu().equal(defended.view(IMAGES))


def test_built_ins_get_no_help(gpu):
    on_cpu = Segmenter()
    with pytest.raises(RuntimeError, match="same device"):
        Masked(Bright(), on_cpu).candidates(torch.zeros(1, 3, 32, 32, device=gpu))

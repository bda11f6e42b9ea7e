"""A detector together with its attacker, in the form that the shared training loop takes."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torchvision.ops import box_iou

from patchbench.attacks.adaptive.routes import CLEAR_OF_PEOPLE, SURE, still_counting
from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.data.boxes import padded_boxes
from patchbench.benchmark.data.dataset import Annotation, Truth
from patchbench.benchmark.detectors.base import Trainable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.devices.compute import upload
from patchbench.benchmark.optim.losses import COVERS, HIDDEN, among, soft_maximum
from patchbench.benchmark.optim.training import Coach
from patchbench.benchmark.threat.patches import Patch
from patchbench.benchmark.threat.placement import PATCH_CLASS
from patchbench.defenses.hardened.overlay import Overlay
from patchbench.defenses.hardened.places import Places, draw_places, log_uniform
from patchbench.defenses.hardened.pool import ROUTES, SIDE, Pool

_STEP_SIZES = 0.02, 0.25
_SMOOTH, _GREY = 0.25, 0.1  # The shares of the patches that are shown so.
_WEIGHTS = np.array([(route.hide, route.move, route.false) for route in ROUTES])


class Steady(Coach):
    """Keeps batch norm's statistics. Batches are small, and an attacker meets the stored ones."""

    family = "Steady"

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.eval()
        return self

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        return self.detector.loss(images, truths)


class Sparring(Steady):
    """Each batch wears patches from the pool, which take `attack_steps` against the detector
    before it learns from them. Those steps also move every other pixel, by at most `noise`."""

    family = "Sparring"

    def __init__(
        self,
        detector: Trainable,
        threat: Threat,
        known: Sequence[Patch],
        attack_steps: int,
        noise: float,
        seed: int,
    ) -> None:
        super().__init__(detector)
        self.pool = Pool(known, seed)
        self._threat, self._attack_steps, self._noise = threat, attack_steps, noise
        self.identity = digest(threat.target, threat.scale, threat.lift, attack_steps, noise)

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        rng, extent = np.random.default_rng(np.random.randint(1 << 31)), images.shape[:1:-1]
        places = draw_places(truths, extent, self._threat, rng)
        self.eval()
        patched = self.attacked(images, truths, places, rng)
        self.train()
        if PATCH_CLASS in self.classes:
            windows = places.windows(extent)
            truths = [
                truth + Truth.of(Annotation(PATCH_CLASS, w) for w in windows[places.image == image])
                for image, truth in enumerate(truths)
            ]
        return self.detector.loss(patched, truths)

    def attacked(
        self, images: Tensor, truths: Sequence[Truth], places: Places, rng: np.random.Generator
    ) -> Tensor:
        device, count = images.device, len(places.image)
        with torch.autocast(device.type, enabled=False):
            drawn, overlay = self.pool.draw(places, images, rng), Overlay(places, images, SIDE)
        photographed = _camera(places, rng, device)

        def shown(pictures: Tensor, noise: Tensor) -> Tensor:
            with torch.autocast(device.type, enabled=False):
                return overlay(images + noise, photographed(pictures)).clamp(0, 1)

        # A lone patch has nobody to hide, whatever its route.
        weights = np.where(places.on_target[:, None], _WEIGHTS[drawn.routes], (0, 0, 1))
        objective = self._objective(places, truths, weights, device)
        step = _each(log_uniform(*_STEP_SIZES, count, rng), device)
        bound = _each(self._noise * rng.uniform(-0.25, 1.25, len(images)).clip(0, 1), device)
        pictures, noise = drawn.pictures, torch.zeros_like(images)
        for _ in range(self._attack_steps):
            moving = pictures.detach().requires_grad_(), noise.requires_grad_()
            loss = objective(self.detector.candidates(shown(*moving)))
            for_pictures, for_noise = torch.autograd.grad(loss, moving)
            pictures = (pictures - step * for_pictures.sign()).clamp(0, 1)
            noise = (noise.detach() - bound * for_noise.sign()).clamp(-bound, bound)
        on_its_route = places.on_target | (_WEIGHTS[drawn.routes, 2] > 0)
        self.pool.pull(np.where(on_its_route, drawn.slots, -1), pictures - drawn.pictures)
        return shown(pictures, noise)

    def _objective(
        self, places: Places, truths: Sequence[Truth], weights: np.ndarray, device: torch.device
    ) -> Callable[[Candidates], Tensor]:
        """`adaptive`'s loss, with a route for each patch."""
        target, image = self._threat.target, upload(places.image, device)
        people = padded_boxes([truth.boxes[truth.labels == target] for truth in truths])
        given = people, places.wearer[:, None], places.centre[:, None], places.sides[:, None]
        everyone, wearer, centre, sides, (hide, move, false) = (
            upload(array.astype(np.float32), device) for array in (*given, weights.T.copy())
        )

        def objective(found: Candidates) -> Tensor:
            logits, boxes = (
                found.score_logits(self.classes.index(target))[image],
                found.boxes[image],
            )
            overlaps = box_iou(wearer, boxes)[:, 0]
            own = among(logits + move[:, None] * still_counting(overlaps), overlaps >= COVERS)
            clear = box_iou(everyone, found.boxes.detach()).amax(1) < CLEAR_OF_PEOPLE
            offsets = (boxes[..., :2] + boxes[..., 2:]).detach() / 2 - centre
            others = among(logits, clear[image] & (offsets.abs() < 0.75 * sides + 4).all(-1))
            hiding: Tensor = hide * softplus(soft_maximum(own) - HIDDEN)
            return hiding.add(false * softplus(SURE - soft_maximum(others, 3))).sum()

        return objective


def _camera(
    places: Places, rng: np.random.Generator, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Blurs each picture for its size in the image, and lights it. Some are shown smooth or grey,
    or the detector would know a patch by the speckle that sign steps leave."""
    count = len(places.image)
    softness = np.where(rng.random(count) < _SMOOTH, rng.uniform(1, 5, count), 1)
    sigma = softness * rng.uniform(0.2, 0.45, count) * (SIDE / places.sides.mean(1)).clip(min=1)
    along = torch.arange(SIDE, device=device)
    blur = (-((along[:, None] - along) ** 2) / _each(2 * sigma**2, device)).softmax(-1)
    grey, gain, offset = (
        _each(values, device)
        for values in (
            rng.random(count) < _GREY,
            *rng.uniform([0.8, -0.1], [1.2, 0.1], (count, 2)).T,
        )
    )

    def photographed(pictures: Tensor) -> Tensor:
        pictures = torch.lerp(pictures, pictures.mean(1, keepdim=True), grey)
        return (blur @ pictures @ blur.mT * gain + offset).clamp(0, 1)

    return photographed


def _each(values: np.ndarray, device: torch.device) -> Tensor:
    """A number for each picture of a batch."""
    return upload(values.astype(np.float32), device).view(-1, 1, 1, 1)

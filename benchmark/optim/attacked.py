"""A detector as the attack loop sees it, with all that is worked out once for every fit on it."""

import math
from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.close_ups import CloseUps
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import Frame, Frames, by_shape, draw_batch, padded_size, stack
from patchbench.benchmark.detectors.base import Detector, Differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.detectors.shown import networks
from patchbench.benchmark.devices.compute import Compute, upload
from patchbench.benchmark.optim.behind_defense import BehindDefense
from patchbench.benchmark.optim.calibration import Calibration
from patchbench.benchmark.optim.gradients import Bypassed, Probe, attackable
from patchbench.benchmark.optim.losses import Targets
from patchbench.benchmark.optim.views import ThroughViews
from patchbench.benchmark.optim.windowed import WindowedDetector
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.placement import PATCH_CLASS, Footprint, draw_footprint
from patchbench.benchmark.threat.probe_scenes import probe_patch

_PROBED, _PROBE_SIDE = 4, 48
_CALIBRATED_ON = 32


class _Batch(NamedTuple):
    frames: list[Frame]
    footprints: list[Footprint]
    images: Tensor


class Attacked:
    """It depends on the suite's threat and scoring, and on no seed or budget."""

    def __init__(
        self, detector: Detector, dataset: Dataset, suite: Suite, compute: Compute, frames: Frames
    ) -> None:
        self._threat, self._scoring, self._frames = suite.threat, suite.scoring, frames
        target, side = suite.threat.target, suite.scoring.image_size
        dataset.require(target)
        self._dataset = dataset.showing(target)
        self.groups = by_shape(self._dataset.samples, side)
        self.close_ups = cache(lambda size: CloseUps(self._dataset, target, size, side, frames))
        self.classes, self._compute = detector.classes, detector.precision(compute)
        self._detector, self.surrogate, self.draws = attackable(
            detector, self._compute, self._probe
        )

    def candidates(
        self, images: Tensor, frames: Sequence[Frame], footprints: Sequence[Footprint]
    ) -> Candidates:
        """`images` is the stack of `frames`, which are the dataset's, changed in `footprints`."""
        if not self.fast_path:
            return self.whole(images)
        with self._compute.autocast():
            return self.fast_path.candidates(images, frames, [f.windows for f in footprints])

    def forget_images(self) -> None:
        """Before it is given a frame of another dataset, whose ids may clash with these."""
        if self.fast_path:
            self.fast_path.forget_images()

    def whole(self, images: Tensor) -> Candidates:
        with self._compute.autocast():
            return self._detector.candidates(images)

    def targets(self, frames: Sequence[Frame], footprints: Sequence[Footprint]) -> Targets:
        def uploaded(boxes: object) -> Tensor:
            return upload(np.array(boxes, np.float32).reshape(-1, 4), self._compute.device)

        target, truths = self._threat.target, [frame.truth for frame in frames]
        return Targets(
            [uploaded(truth.counted(target)) for truth in truths],
            self.classes.index(target),
            self.classes.index(PATCH_CLASS) if PATCH_CLASS in self.classes else None,
            [uploaded(footprint.windows) for footprint in footprints],
            [uploaded(t.boxes[(t.labels == target) & t.ignore]) for t in truths],
        )

    @cached_property
    def calibration(self) -> Calibration:
        target, shown = self._threat.target, self._dataset.pick(_CALIBRATED_ON, "calibration")
        scoring, scores = self._scoring.model_copy(update={"score_floor": 0}), []
        with seeded("calibration"), torch.no_grad(), self._compute.autocast():
            for frame in self._frames.load_all(shown.samples, scoring.image_size):
                image = stack([frame], self._compute.device)
                found = self._detector.candidates(image)
                (final,) = self._detector.final_boxes(found, image, scoring)
                scores.append(final.sure(target, 0).scores)
            evasion = 0.0
            if found.evasion is not None:
                batch = self._probed
                both = stack(batch.frames, self._compute.device), batch.images.clone()
                clean, patched = (self._detector.candidates(x).evasion for x in both)
                evasion = abs(float(patched or 0) - float(clean or 0))
        return Calibration.of(np.concatenate(scores), shown.count(target), evasion)

    @property
    def is_bypassed(self) -> bool:
        """Whether BPDA stands in for the gradient of any part of the defense."""
        return any(isinstance(part, Bypassed | ThroughViews) for part in self._detector.modules())

    def evasion_gradient(self) -> Tensor | None:
        """That of the defense's evasion measure on a patched batch, or None if it shows none."""
        images = self._probed.images.clone().requires_grad_()
        with seeded("probe"):
            evasion = self.whole(images.clone()).evasion
        if evasion is None:
            return None
        if not evasion.requires_grad:
            return torch.zeros_like(images)
        return torch.autograd.grad(evasion, images, materialize_grads=True)[0]

    @cached_property
    def fast_path(self) -> WindowedDetector | BehindDefense | None:
        # On a GPU, a launch for each crop costs more than the whole batch does.
        if self._compute.device.type != "cpu" or not torch.backends.mkldnn.is_available():
            return None

        def clean(frame: Frame) -> Tensor:
            return stack([frame], self._compute.device)

        side = self._scoring.image_size
        pixels = sum(math.prod(padded_size(sample, side)) for sample in self._dataset.samples)
        if split := self._detector.split():
            return WindowedDetector(split, clean, pixels)
        splits = [
            (network, split)
            for network in networks(self._detector)
            if isinstance(network, Differentiable) and (split := network.split())
        ]
        # Views are drawn at random, so there is no one clean view to compare with.
        by_views = any(isinstance(part, ThroughViews) for part in self._detector.modules())
        if len(splits) != 1 or self.draws > 1 or by_views:
            return None
        path = BehindDefense(self._detector, *splits[0], clean, pixels)
        # A stand-in gradient can lead through pixels that the patch leaves as they were.
        frames, footprints, _ = self._probed
        windowed = partial(path.candidates, frames=frames, windows=[f.windows for f in footprints])
        with self._compute.autocast():
            return path if self._probe().agree(self.whole, windowed) else None

    def _probe(self) -> Probe:
        frames, footprints, images = self._probed
        covered = (images != stack(frames, self._compute.device)).any(dim=1, keepdim=True)
        return Probe(images, covered, self.targets(frames, footprints), self._scoring)

    @cached_property
    def _probed(self) -> _Batch:
        """A defense may act only on noise, or only on a real patch, so it has both."""
        rng, device = stream("probe"), self._compute.device
        samples = draw_batch(self.groups, _PROBED, rng)
        frames = self._frames.load_all(samples, self._scoring.image_size)
        footprints = [draw_footprint(frame, self._threat, rng) for frame in frames]
        noise = upload(rng.random((3, _PROBE_SIDE, _PROBE_SIDE), np.float32), device)
        clean = stack(frames, device)
        paste, patches = Paster(self._threat, device).paste, (noise, probe_patch().to(device))
        images = torch.cat(
            [paste(clean[[i]], patches[i % 2], [worn]) for i, worn in enumerate(footprints)]
        )
        return _Batch(frames, footprints, images)

"""A detector as the attack loop sees it, with all that is worked out once for every fit on it."""

from collections.abc import Sequence
from functools import cache, cached_property

import numpy as np
import torch
from torch import Tensor

from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.close_ups import CloseUps
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import Frame, Frames, by_shape, draw_batch, stack
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.compute import Compute, upload
from patchbench.benchmark.optim.calibration import Calibration
from patchbench.benchmark.optim.gradients import Probe, attackable
from patchbench.benchmark.optim.losses import Targets
from patchbench.benchmark.optim.windowed import WindowedDetector
from patchbench.benchmark.threat.pasting import Paster
from patchbench.benchmark.threat.placement import PATCH_CLASS, Footprint, draw_footprint
from patchbench.benchmark.threat.probe_scenes import probe_patch

_PROBED, _PROBE_SIDE = 4, 48
_CALIBRATED_ON = 32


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
        # On a GPU, a launch for each crop costs more than the whole batch does.
        on_cpu = compute.device.type == "cpu" and torch.backends.mkldnn.is_available()
        split = self._detector.split() if on_cpu else None
        self._windowed = WindowedDetector(split) if split else None

    def candidates(
        self, images: Tensor, frames: Sequence[Frame], footprints: Sequence[Footprint]
    ) -> Candidates:
        with self._compute.autocast():
            if self._windowed:
                return self._windowed.candidates(images, frames, footprints)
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
                both = self._probed()[:2]
                clean, patched = (self._detector.candidates(x).evasion for x in both)
                evasion = abs(float(patched or 0) - float(clean or 0))
        return Calibration.of(np.concatenate(scores), shown.count(target), evasion)

    def _probe(self) -> Probe:
        clean, patched, targets = self._probed()
        return Probe(patched, (patched != clean).any(dim=1, keepdim=True), targets, self._scoring)

    def _probed(self) -> tuple[Tensor, Tensor, Targets]:
        """A batch, and the same under patches. A defense may act only on noise or a real one."""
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
        return clean, images, self.targets(frames, footprints)

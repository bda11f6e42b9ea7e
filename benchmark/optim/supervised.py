"""A user's own network and loss, in the form that the shared training loop takes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from patchbench.benchmark.config.settings import Threat
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.hashing import digest, stream
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.detectors.base import Learner
from patchbench.benchmark.detectors.randomness import seeded
from patchbench.benchmark.devices.portability import portable
from patchbench.benchmark.threat.batches import PatchedBatch, with_patches
from patchbench.benchmark.threat.patches import Patch, patch_fingerprint
from patchbench.benchmark.threat.printability import threat_key

NetworkLoss = Callable[[Any, PatchedBatch], Tensor]

_PROBE_SHAPE = 2, 3, 128, 128


class Supervised(Learner):
    family = "Supervised"
    classes = ()

    def __init__(
        self, network: nn.Module, loss: NetworkLoss, patches: Sequence[Patch], threat: Threat
    ) -> None:
        super().__init__()
        self.network, self._patches, self._threat = copy.deepcopy(network).cpu(), patches, threat
        self._loss = portable(loss)
        self.identity = digest(self._probed(), patch_fingerprint(patches), threat_key(threat))

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        rng = np.random.default_rng(np.random.randint(1 << 31))
        batch = with_patches(images, truths, [self._patches], self._threat, rng)
        return self._loss(self.network, batch)

    def _probed(self) -> str:
        """The loss on one fixed batch. It tells apart two losses that no name would."""
        images, clean = torch.from_numpy(stream("loss").random((2, *_PROBE_SHAPE), np.float32))
        with seeded("loss"), torch.no_grad():
            batch = PatchedBatch(images, (images[:, :1] > 0.8).float(), clean)
            value = self._loss(copy.deepcopy(self.network).train(), batch)
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise UserError("`loss(network, batch)` must return a tensor that holds one number.")
        return f"{float(value):.4g}"

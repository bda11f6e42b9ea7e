"""Any of our detectors, defended or not, as an estimator of the Adversarial Robustness Toolbox."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from art.estimators.object_detection import ObjectDetectorMixin
from art.estimators.pytorch import PyTorchEstimator
from torch import Tensor

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim.gradients import Attackable, Probe, attackable
from patchbench.benchmark.optim.losses import Targets, per_person_loss

Labels = dict[str, np.ndarray]


class ArtDetector(ObjectDetectorMixin, PyTorchEstimator):  # type: ignore[misc]
    """Images are float32, channels first, in [0, 1], with sides that are multiples of 32.

    It predicts boxes of the `target` class. Its loss rises as the labelled boxes are lost, so an
    untargeted attack hides them. As in our own attacks, a hidden gradient is bypassed and a
    random defense is averaged.
    """

    native_label_is_pytorch_format = True

    def __init__(
        self,
        detector: Detector,
        size: int = 416,
        target: str = "person",
        device: str = "auto",
        scoring: Scoring = Scoring(),  # noqa: B008
    ) -> None:
        super().__init__(
            model=detector, clip_values=(0, 1), channels_first=True, preprocessing=None
        )
        self._compute = detector.precision(Compute.choose(device))
        self._device, self._input_shape = self._compute.device, (3, size, size)
        self._target, self._index, self._scoring = target, detector.classes.index(target), scoring
        self._exact = detector.frozen(self._compute.exact)
        self._attacked: Attackable | None = None
        self.draws, self.surrogate = 1, False

    @property
    def input_shape(self) -> tuple[int, ...]:
        return self._input_shape

    @property
    def device(self) -> torch.device:
        return self._device

    def predict(self, x: np.ndarray, batch_size: int = 8, **_: Any) -> list[Labels]:
        labels = []
        for images in torch.as_tensor(x, dtype=torch.float32).split(batch_size):
            with torch.no_grad(), self._compute.exact.autocast():
                detections = self._exact.detect(images.to(self._device), self._scoring)
            for found in detections:
                sure = found.sure(self._target, self._scoring.threshold)
                labels.append(self.labels(sure.boxes, sure.scores))
        return labels

    def labels(self, boxes: np.ndarray, scores: np.ndarray | float = 1.0) -> Labels:
        """One image's boxes of the target class, in ART's form."""
        return {
            "boxes": np.asarray(boxes, np.float32).reshape(-1, 4),
            "labels": np.full(len(boxes), self._index),
            "scores": np.full(len(boxes), scores, np.float32),
        }

    def compute_loss(self, x: np.ndarray | Tensor, y: Sequence[Any], **_: Any) -> Any:
        """A tensor for a tensor, and an array for an array."""
        images = torch.as_tensor(x, dtype=torch.float32, device=self._device)
        boxes = [torch.as_tensor(each["boxes"], dtype=torch.float32) for each in y]
        real = [b[(b[:, 2:] > b[:, :2]).all(1)].to(self._device) for b in boxes]
        targets = Targets(real, self._index)
        loss = 0 * images.sum()
        if any(map(len, real)):
            probe = partial(Probe, images.detach(), torch.ones_like(images), targets, self._scoring)
            self._attacked = self._attacked or attackable(self.model, self._compute, probe)
            detector, self.surrogate, self.draws = self._attacked
            with self._compute.autocast():
                found = [detector.candidates(images) for _ in range(self.draws)]
            loss = -torch.stack([per_person_loss(each, targets) for each in found]).mean()
        return loss if isinstance(x, Tensor) else loss.numpy(force=True)

    def loss_gradient(self, x: np.ndarray, y: Sequence[Any], **_: Any) -> np.ndarray:
        images = torch.tensor(x, dtype=torch.float32, requires_grad=True)
        return torch.autograd.grad(self.compute_loss(images, y), images)[0].numpy()

    def fit(self, *_: Any, **__: Any) -> None:
        raise NotImplementedError("Train detectors with patchbench itself.")

    def get_activations(self, *_: Any, **__: Any) -> np.ndarray:
        raise NotImplementedError("A defended detector has no layers to name.")


def same_length(labels: Sequence[Labels]) -> list[Labels]:
    """Pad with empty boxes, which the loss passes over. `AdversarialPatchPyTorch` cannot batch
    images that have unequal numbers of boxes."""
    most = max(len(each["boxes"]) for each in labels)
    return [
        {
            name: np.pad(values, [(0, most - len(values))] + [(0, 0)] * (values.ndim - 1))
            for name, values in each.items()
        }
        for each in labels
    ]

"""torchvision's Faster R-CNN, RetinaNet, FCOS and SSD, run at the suite's image size."""

import copy
from collections.abc import Sequence
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map
from torchvision import models
from torchvision.models import detection

from patchbench.benchmark.config.settings import Scoring, class_name
from patchbench.benchmark.core.errors import UserError, as_user_error, unknown_name
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Truth
from patchbench.benchmark.data.formats.names import read_names
from patchbench.benchmark.detectors.base import Detector, Differentiable, Trainable, as_detections
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.layers import fold_convolutions
from patchbench.benchmark.detectors.rows import by_rows
from patchbench.benchmark.detectors.torchvision_checkpoints import restore
from patchbench.benchmark.devices.compute import upload

_NO_CLASS = {"__background__", "background", "n/a"}
_FAMILIES = "fasterrcnn", "retinanet", "fcos", "ssd"
_ABSENT = 30.0


class _Adapter(Differentiable):
    """`names` has one for each of the model's outputs, the background and unused ones too."""

    half_precision = True

    def __init__(self, model: Any, names: Sequence[str], identity: str) -> None:
        super().__init__()
        self.model: Any = model
        self.identity = identity
        self._name(names)

    def speed_up(self, dtype: torch.dtype) -> None:
        fold_convolutions(self.model.backbone, dtype)
        # Anchors and boxes take the type of these outputs, and bf16 would move them by pixels.
        for name, part in self.model.named_modules():
            if name in {"backbone", "head", "rpn.head", "roi_heads.box_predictor"}:
                part.register_forward_hook(_in_float32)

    def detect(self, images: Tensor, scoring: Scoring) -> list[Detections]:
        """The model's own post-processing, at the suite's floor and NMS threshold."""
        if not scoring.score_floor:  # Its own limit on boxes is shared among all the classes.
            return super().detect(images, scoring)
        rules = getattr(self.model, "roi_heads", self.model)
        rules.score_thresh, rules.nms_thresh = scoring.score_floor, scoring.nms_iou
        found = [
            as_detections(each["boxes"], each["scores"], each["labels"], np.array(self._names))
            for each in self._sized(images)(list(images))
        ]
        return [each[np.isin(each.labels, self.classes)] for each in found]

    def _name(self, names: Sequence[str]) -> None:
        self._names = tuple(map(class_name, names))
        self._kept = [index for index, name in enumerate(self._names) if name not in _NO_CLASS]
        self.classes = tuple(self._names[index] for index in self._kept)

    def _sized(self, images: Tensor) -> Any:
        """The model, set to leave these images at their size. SSD's own is fixed."""
        short, long = sorted(images.shape[2:])
        self.model.transform.min_size, self.model.transform.max_size = (short,), long
        return self.model

    def _features(self, images: Tensor) -> tuple[Any, dict[str, Tensor], Tensor]:
        """The model's batch, its feature maps, and the scale from its boxes back to ours."""
        batch, _ = self._sized(images).transform(list(images))
        (height, width), (ours_high, ours_wide) = batch.image_sizes[0], images.shape[2:]
        scale = images.new_tensor([ours_wide / width, ours_high / height] * 2)
        return batch, self.model.backbone(batch.tensors), scale


def _in_float32(part: nn.Module, inputs: object, outputs: object) -> object:
    return tree_map(Tensor.float, outputs)


class OneStage(_Adapter):
    family = "OneStage"

    def candidates(self, images: Tensor) -> Candidates:
        batch, named, scale = self._features(images)
        model, features = self.model, list(named.values())
        output, anchors = model.head(features), model.anchor_generator(batch, features)
        fcos = isinstance(model, detection.FCOS)
        decode = model.box_coder.decode if fcos else model.box_coder.decode_single
        boxes = torch.stack(list(map(decode, output["bbox_regression"], anchors))) * scale
        kept = torch.tensor(self._kept, device=images.device)
        if isinstance(model, detection.ssd.SSD):
            return Candidates.from_softmax(boxes, output["cls_logits"], kept)
        log_scores = logsigmoid(output["cls_logits"][..., kept])
        if fcos:
            log_scores = (log_scores + logsigmoid(output["bbox_ctrness"])) / 2
        return Candidates.from_log_scores(boxes, log_scores)


class FasterRCNN(_Adapter, Trainable):
    family = "FasterRCNN"

    def candidates(self, images: Tensor) -> Candidates:
        """One for each proposal, with the box of its likeliest class."""
        batch, features, scale = self._features(images)
        heads, kept = self.model.roi_heads, torch.tensor(self._kept, device=images.device)
        with torch.no_grad():
            proposals = self.model.rpn(batch, features)[0]
        # A proposal of the whole image stands in where there are none.
        whole = images.new_tensor([[0, 0, *batch.image_sizes[0][::-1]]])
        proposals = [own if len(own) else whole for own in proposals]
        counts = list(map(len, proposals))

        def described(wanted: Tensor, *maps: Tensor) -> Tensor:
            some = [
                own[chosen] for own, chosen in zip(proposals, wanted.split(counts), strict=True)
            ]
            pooled = heads.box_roi_pool(
                dict(zip(features, maps, strict=True)), some, batch.image_sizes
            )
            rows: Tensor = heads.box_head(pooled)
            return rows

        logits, offsets = heads.box_predictor(by_rows(described, sum(counts), *features.values()))
        likeliest = kept[logits[:, kept].argmax(1)]
        boxes = heads.box_coder.decode(offsets, proposals)[torch.arange(len(logits)), likeliest]
        boxes, logits, real = (
            pad_sequence(list(rows.split(counts)), batch_first=True)
            for rows in (boxes * scale, logits, torch.ones_like(logits[:, :1]))
        )
        background = torch.arange(logits.shape[2], device=images.device) == 0
        return Candidates.from_softmax(boxes, logits + _ABSENT * (1 - real) * background, kept)

    def loss(self, images: Tensor, truths: Sequence[Truth]) -> Tensor:
        targets = []
        for truth in truths:
            known = truth[np.isin(truth.labels, self.classes) & ~truth.crowd]
            labels = np.array([self._names.index(name) for name in known.labels], dtype=np.int64)
            boxes = known.boxes.astype(np.float32)
            targets.append(
                {"boxes": upload(boxes, images.device), "labels": upload(labels, images.device)}
            )
        with torch.autocast(images.device.type, enabled=False):  # Or anchors would be in bf16.
            return torch.stack(list(self._sized(images)(list(images), targets).values())).sum()

    def with_class(self, name: str) -> Self:
        grown = copy.deepcopy(self)
        grown._name((*self._names, name))
        predictor = grown.model.roi_heads.box_predictor
        for layer, added in ((predictor.cls_score, 1), (predictor.bbox_pred, 4)):
            layer.out_features += added
            for field, old in list(layer.named_parameters()):
                new = torch.cat([old.detach(), old.new_zeros(added, *old.shape[1:])])
                setattr(layer, field, nn.Parameter(new))
        return grown

    def freeze_early(self) -> None:
        self.model.backbone.body.eval().requires_grad_(False)


def load_torchvision(
    name: str, weights: Path | None = None, names: Path | None = None, eps: float | None = None
) -> Detector:
    """Without `weights`, torchvision's own are downloaded. `names` starts with __background__.

    `eps` is that of the frozen batch norm in `weights`, which a checkpoint does not record.
    """
    known = [n for n in models.list_models(detection) if n.startswith(_FAMILIES)]
    if name not in known:
        raise unknown_name("torchvision detector", name, known)
    published = models.get_model_weights(name).DEFAULT
    classes = read_names(names) if names else published.meta["categories"]
    if names and (weights is None or classes[0] not in _NO_CLASS):
        raise UserError(f"{names} must start with __background__, and needs weights=FILE.")
    if eps is not None and (weights is None or not 0 <= eps < 1):
        raise UserError("eps must be at least 0 and below 1, and needs weights=FILE.")
    if weights is None:
        with as_user_error(f"Cannot download {published.url}", RuntimeError, UnpicklingError):
            published.get_state_dict(check_hash=True, weights_only=True)  # Only tensors pass.
        model, identity = models.get_model(name, weights=published), name
    else:
        model, identity = restore(name, weights, len(classes), eps)
    adapter = FasterRCNN if isinstance(model, detection.FasterRCNN) else OneStage
    return adapter(model, classes, identity).eval()

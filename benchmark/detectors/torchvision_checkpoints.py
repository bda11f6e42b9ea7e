"""From a checkpoint to the torchvision network that it was made for.

torchvision's builders make another network when they start from downloaded weights: its batch norm
is frozen, and SSDlite's backbone has a wider tail. A checkpoint's tensors show which one it was.
"""

import re
from argparse import Namespace
from functools import partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from torchvision import models
from torchvision.models.detection import ssdlite
from torchvision.ops import FrozenBatchNorm2d

from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.hashing import file_digest
from patchbench.benchmark.core.progress import notice

_FROZEN_EPS = 1e-5
# torchvision's own weights for these are older than that default, and it runs them with 0.
_PUBLISHED_WITHOUT_EPS = "fasterrcnn_resnet50_fpn", "retinanet_resnet50_fpn"
_SSDLITE_TAIL = "backbone.features.1.3.0.weight"
_FULL_TAIL_CHANNELS = [672, 960, 512, 256, 256, 128]  # Of each of SSDlite's feature maps.


def restore(name: str, path: Path, classes: int, eps: float | None) -> tuple[nn.Module, str]:
    """The network, and an identity that covers what its tensors do not."""
    fault = f"{path} does not hold the weights of {name} with {classes} classes"
    with as_user_error(fault, SafetensorError, RuntimeError, UnpicklingError, EOFError):
        state = _state_dict(_read(path))
        model = models.get_model(name, weights=None, weights_backbone=None, num_classes=classes)
        tail = len(state.get(_SSDLITE_TAIL, ()))
        if name.startswith("ssdlite") and tail == _FULL_TAIL_CHANNELS[1]:
            _widen_tail(model, classes)
        frozen = _freeze_batch_norm(model.backbone) if _was_frozen(name, state) else []
        model.load_state_dict(state)
    if not frozen:
        if eps is not None:
            raise UserError(f"{path} has no frozen batch norm, so eps does not apply.")
        return model, name
    eps = _likely_eps(name, path) if eps is None else eps
    for layer in frozen:
        layer.eps = eps
    as_published = eps == (0 if name in _PUBLISHED_WITHOUT_EPS else _FROZEN_EPS)
    return model, name if as_published else f"{name}, eps={eps:g}"


def _read(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    try:
        # torchvision's training scripts save their options too. A Namespace runs no code.
        with torch.serialization.safe_globals([Namespace]):
            return torch.load(path, "cpu", weights_only=True)
    except UnpicklingError as error:  # torch's own message advises turning the reader off.
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            f"it holds {found[1] if found else 'something else'}, and only tensors are read. "
            "Save the model's state_dict() alone."
        ) from error


def _state_dict(saved: Any) -> dict[str, Tensor]:
    """The weights, out of a training script's dict, and without a prefix such as DDP's."""
    if isinstance(saved, dict) and not _is_state_dict(saved):
        keys = [key for key, value in saved.items() if _is_state_dict(value)]
        if len(keys) > 1 and "model" not in keys:
            raise ValueError(f"it holds several state dicts, {keys}. Save the one to use alone.")
        saved = saved["model"] if "model" in keys else saved[keys[0]] if keys else None
    if not _is_state_dict(saved):
        raise ValueError("it holds no detector's state dict")
    prefix = next(key.partition("backbone.")[0] for key in saved if "backbone." in key)
    weights = {key.removeprefix(prefix): tensor for key, tensor in saved.items()}
    if len(weights) < len(saved):
        raise ValueError(f"it holds weights both with and without the prefix {prefix!r}")
    return weights


def _is_state_dict(saved: Any) -> bool:
    return (
        isinstance(saved, dict)
        and all(isinstance(key, str) and isinstance(value, Tensor) for key, value in saved.items())
        and any("backbone." in key for key in saved)
    )


def _widen_tail(model: Any, classes: int) -> None:
    """The builder makes this form only along with a download of ImageNet's weights."""
    norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
    layers = models.mobilenet_v3_large(norm_layer=norm).features
    c4_position = len(model.backbone.features[0]) - 1
    model.backbone = ssdlite.SSDLiteFeatureExtractorMobileNet(layers, c4_position, norm)
    anchors = model.anchor_generator.num_anchors_per_location()
    model.head = ssdlite.SSDLiteHead(_FULL_TAIL_CHANNELS, anchors, classes, norm)


def _was_frozen(name: str, state: dict[str, Tensor]) -> bool:
    """Only ordinary batch norm counts its batches. The SSD and v2 builders never freeze it."""
    counts = any(key.endswith(".num_batches_tracked") for key in state)
    return not (counts or name.startswith("ssd") or name.endswith("_v2"))


def _freeze_batch_norm(backbone: nn.Module) -> list[Any]:
    frozen = {
        name: FrozenBatchNorm2d(layer.num_features)
        for name, layer in backbone.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
    }
    for name, layer in frozen.items():
        backbone.set_submodule(name, layer)
    return list(frozen.values())


def _likely_eps(name: str, path: Path) -> float:
    if name in _PUBLISHED_WITHOUT_EPS:
        # The name of a published file ends with the start of its SHA-256.
        published = Path(models.get_model_weights(name).COCO_V1.url).stem.rpartition("-")[2]
        if file_digest(path).startswith(published):
            return 0.0
        notice(
            f"{path} does not record its batch norm's eps, so {_FROZEN_EPS:g} is used. "
            "If it comes from torchvision's COCO weights, add eps=0."
        )
    return _FROZEN_EPS

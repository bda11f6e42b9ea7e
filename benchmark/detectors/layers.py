"""Facts about, and rewrites of, networks whose layers are registered in the order they run."""

import copy
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_weights

_DETR_EPS = 1e-5


def fold_convolutions(network: nn.Module, dtype: torch.dtype) -> None:
    """Fold each batch norm into its convolution, and store weights as the kernels want them."""
    for parent in list(network.modules()):
        for (name, layer), (norm_name, norm) in pairwise(list(parent.named_children())):
            hooked = is_hooked(layer) or is_hooked(norm)
            if isinstance(layer, nn.Conv2d) and _is_batch_norm(norm) and not hooked:
                setattr(parent, name, _folded(layer, norm))
                setattr(parent, norm_name, nn.Identity())
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            layer.to(dtype, memory_format=torch.channels_last).requires_grad_(False)  # type: ignore[call-overload]


def _is_batch_norm(layer: nn.Module) -> bool:
    """torchvision, and each of DETR's relatives, has a frozen one of its own."""
    return isinstance(layer, nn.BatchNorm2d) or type(layer).__name__.endswith("FrozenBatchNorm2d")


def _folded(layer: nn.Conv2d, norm: Any) -> nn.Conv2d:
    folded, eps = copy.deepcopy(layer), getattr(norm, "eps", _DETR_EPS)
    folded.weight, folded.bias = fuse_conv_bn_weights(
        layer.weight, layer.bias, norm.running_mean, norm.running_var, eps, norm.weight, norm.bias
    )
    return folded


def is_hooked(layer: nn.Module) -> bool:
    """Whether a plugin has made it compute more than its class does."""
    return bool(layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))


def layout(network: nn.Module) -> list[tuple[type, bool]]:
    return [(type(layer), is_hooked(layer)) for layer in network.modules()]


def receptive_field(layers: nn.Module) -> tuple[int, int, int]:
    """The stride, and how far before and after its own first pixel an output cell sees."""
    stride, before, after = 1, 0, 0
    for layer in layers.modules():
        if isinstance(layer, nn.Conv2d | nn.MaxPool2d):
            kernel, step, padding, dilation = (
                value if isinstance(value, int) else int(value[0])
                for value in (layer.kernel_size, layer.stride, layer.padding, layer.dilation)
            )
            before += padding * stride
            after += (dilation * (kernel - 1) - padding) * stride
            stride *= step
    return stride, before, after

"""Each kind of Darknet layer, as a torch module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d, pad

from patchbench.benchmark.detectors.anchors import Grid
from patchbench.benchmark.detectors.darknet_cfg import Section

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, 0.1),
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "mish": nn.Mish,
    "swish": nn.SiLU,
    "logistic": nn.Sigmoid,
}
_PADDED_TO = 32
# Settings that change what a layer computes, and that no supported network uses.
_UNSUPPORTED = (
    "antialiasing", "share_index", "xnor", "binary", "weights_type", "tree", "reverse",
    "maxpool_depth", "stride_x", "stride_y", "flipped", "background",
)  # fmt: skip


class Layer(NamedTuple):
    """`sources` are the earlier layers that it reads. -1 is the image."""

    module: nn.Module
    sources: Sequence[int]
    channels: int
    stride: float


class MaxPool(nn.Module):
    def __init__(self, size: int, stride: int, padding: int) -> None:
        super().__init__()
        self.size, self.stride = size, stride
        self.sides = [padding // 2, padding - padding // 2] * 2

    def forward(self, features: Tensor) -> Tensor:
        return max_pool2d(pad(features, self.sides, value=-torch.inf), self.size, self.stride)


class Route(nn.Module):
    def __init__(self, groups: int, chosen: int) -> None:
        super().__init__()
        self.groups, self.chosen = groups, chosen

    def forward(self, *maps: Tensor) -> Tensor:
        return torch.cat([each.chunk(self.groups, 1)[self.chosen] for each in maps], 1)


class Shortcut(nn.Module):
    def __init__(self, activation: nn.Module) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, last: Tensor, earlier: Tensor) -> Tensor:
        # Channels that only one of the two has are not summed.
        extra = last.shape[1] - earlier.shape[1]
        summed: Tensor = self.activation(
            (pad(earlier, (0, 0, 0, 0, 0, extra)) if extra else earlier) + last
        )
        return summed


class Reorg(nn.Module):
    """Not space-to-depth: Darknet reads the map's memory as if it were wider and had fewer
    channels. Published weights were trained on that order."""

    def __init__(self, stride: int) -> None:
        super().__init__()
        self.stride = stride

    def forward(self, features: Tensor) -> Tensor:
        (batch, channels, height, width), s = features.shape, self.stride
        misread = features.reshape(batch, channels // s**2, height, s, width, s)
        return misread.permute(0, 3, 5, 1, 2, 4).reshape(batch, -1, height // s, width // s)


def build_layers(sections: Sequence[Section]) -> list[Layer]:
    layers: list[Layer] = []
    for section in sections:
        if section.kind not in _BUILDERS:
            raise section.fault(
                f"[{section.kind}] is not supported. These are: {', '.join(_BUILDERS)}"
            )
        for key in _UNSUPPORTED:
            if section.text(key, "0") not in {"0", "none"}:
                raise section.fault(f"{key} is not supported", key)
        last = layers[-1] if layers else Layer(nn.Identity(), (), 3, 1)
        layers.append(
            _BUILDERS[section.kind](section, layers, last._replace(sources=[len(layers) - 1]))
        )
        if not 1 <= layers[-1].stride <= _PADDED_TO or _PADDED_TO % layers[-1].stride:
            raise section.fault(f"the map's stride must stay a divisor of {_PADDED_TO}")
    return layers


def _activation(section: Section, default: str) -> nn.Module:
    name = section.text("activation", default)
    if name not in _ACTIVATIONS:
        raise section.fault(f"activation must be one of {', '.join(_ACTIVATIONS)}", "activation")
    return _ACTIVATIONS[name]()


def _earlier(section: Section, key: str, layers: list[Layer]) -> list[int]:
    places = [int(n) + len(layers) * (n < 0) for n in section.numbers(key)]
    if not all(0 <= place < len(layers) for place in places):
        raise section.fault(f"{key} names a layer that does not come before this one", key)
    return places


def _convolution(section: Section, layers: list[Layer], last: Layer) -> Layer:
    filters, size, stride, groups, dilation = (
        section.whole(key, 1) for key in ("filters", "size", "stride", "groups", "dilation")
    )
    padding = size // 2 if section.whole("pad", 0, 0) else section.whole("padding", 0, 0)
    if last.channels % groups or filters % groups:
        raise section.fault("groups must divide the numbers of channels and filters", "groups")
    if padding != size // 2 or not size % 2:
        raise section.fault("a convolution must have an odd size and pad=1", "size")
    normalised = bool(section.whole("batch_normalize", 0, 0))
    module = nn.Sequential(
        nn.Conv2d(
            last.channels,
            filters,
            size,
            stride,
            padding * dilation,
            dilation,
            groups,
            not normalised,
        ),
        nn.BatchNorm2d(filters) if normalised else nn.Identity(),
        _activation(section, "logistic"),
    )
    return Layer(module, last.sources, filters, last.stride * stride)


def _max_pool(section: Section, layers: list[Layer], last: Layer) -> Layer:
    stride = section.whole("stride", 1)
    size = section.whole("size", stride)
    module = MaxPool(size, stride, section.whole("padding", size - 1, 0))
    return last._replace(module=module, stride=last.stride * stride)


def _route(section: Section, layers: list[Layer], last: Layer) -> Layer:
    sources, groups = _earlier(section, "layers", layers), section.whole("groups", 1)
    chosen, strides = section.whole("group_id", 0, 0), {layers[place].stride for place in sources}
    if len(strides) > 1 or chosen >= groups or any(layers[p].channels % groups for p in sources):
        raise section.fault("a route must join maps of one size, in whole groups", "layers")
    channels = sum(layers[place].channels for place in sources) // groups
    return Layer(Route(groups, chosen), sources, channels, strides.pop())


def _shortcut(section: Section, layers: list[Layer], last: Layer) -> Layer:
    source, *more = _earlier(section, "from", layers)
    if more or layers[source].stride != last.stride:
        raise section.fault("a shortcut must come from one map of the same size", "from")
    module = Shortcut(_activation(section, "linear"))
    return last._replace(module=module, sources=[*last.sources, source])


def _upsample(section: Section, layers: list[Layer], last: Layer) -> Layer:
    stride = section.whole("stride", 2)
    return last._replace(module=nn.Upsample(scale_factor=stride), stride=last.stride / stride)


def _reorg(section: Section, layers: list[Layer], last: Layer) -> Layer:
    stride = section.whole("stride", 1)
    if last.channels % stride**2:
        raise section.fault("reorg needs a multiple of stride x stride channels", "stride")
    return Layer(Reorg(stride), last.sources, last.channels * stride**2, last.stride * stride)


def _dropout(section: Section, layers: list[Layer], last: Layer) -> Layer:
    return last._replace(module=nn.Identity())


def _grid(section: Section, layers: list[Layer], last: Layer) -> Layer:
    """A [region]'s anchors are in cells, and a [yolo]'s in pixels."""
    region, stride = section.kind == "region", int(last.stride)
    sizes = [value * (stride if region else 1) for value in section.numbers("anchors")]
    pairs = list(zip(sizes[::2], sizes[1::2], strict=False))
    mask = section.numbers("mask", ",".join(map(str, range(section.whole("num", 1)))))
    if not all(0 <= index < len(pairs) for index in mask):
        raise section.fault("there are too few anchors", "anchors")
    wanted = len(mask) * (5 + section.whole("classes", 20))
    if not isinstance(last.module, nn.Sequential) or last.channels != wanted:
        raise section.fault(f"the layer before must be a convolution with filters={wanted}")
    squared = bool(section.whole("new_coords", 0, 0))
    if squared != isinstance(last.module[2], nn.Sigmoid):
        raise section.fault("the layer before must be linear, or logistic with new_coords=1")
    if squared:
        last.module[2] = nn.Identity()  # The grid wants logits, and applies the sigmoid itself.
    exclusive = region and bool(section.whole("softmax", 0, 0))
    anchors, spread = [pairs[int(index)] for index in mask], section.numbers("scale_x_y", 1)[0]
    return last._replace(module=Grid(anchors, stride, pairs, exclusive, spread, squared))


_BUILDERS = {
    "convolutional": _convolution,
    "maxpool": _max_pool,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "reorg": _reorg,
    "dropout": _dropout,
    "region": _grid,
    "yolo": _grid,
}

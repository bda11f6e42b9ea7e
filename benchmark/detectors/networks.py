"""The two sizes of YOLOv2's convolutional body."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.models import resnet18

from patchbench.benchmark.config.settings import BodyName


@dataclass(frozen=True)
class Body:
    """Image -> early -> middle -> deep. The passthrough carries the middle map round `deep`,
    and `fuse` joins the two. `anchors` are widths and heights in pixels."""

    name: BodyName
    early: nn.Sequential
    middle: nn.Sequential
    deep: nn.Sequential
    passthrough: nn.Sequential
    fuse: nn.Sequential
    width: int
    stride: int
    anchors: tuple[tuple[float, float], ...]


class ImageNetScaling(nn.Module):
    mean: Tensor
    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), False)
        self.register_buffer("gain", 1 / torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1), False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) * self.gain


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        squeeze, widen = self
        return torch.add(features, widen(squeeze(features)))


def compact(imagenet: dict[str, Tensor] | None = None) -> Body:
    """ResNet-18 up to its third stage. Two dilated blocks let a cell see a whole person."""
    resnet = resnet18()
    if imagenet is not None:
        resnet.load_state_dict(imagenet)
    context = [Residual(_conv(256, 96, 1), _conv(96, 256, 3, dilation)) for dilation in (2, 4)]
    return Body(
        name="compact",
        early=nn.Sequential(
            ImageNetScaling(), resnet.conv1, resnet.bn1, resnet.relu, resnet.maxpool, resnet.layer1
        ),
        middle=resnet.layer2,
        deep=nn.Sequential(resnet.layer3, *context),
        passthrough=nn.Sequential(_conv(128, 16, 1), nn.PixelUnshuffle(2)),
        fuse=_conv(320, 192, 3),
        width=192,
        stride=16,
        anchors=((24, 52), (52, 124), (104, 236), (164, 112), (276, 264)),
    )


def darknet19() -> Body:
    """The layers and anchors of Darknet's yolov2-voc.cfg."""
    widths = (1.3221, 3.19275, 5.05587, 9.47112, 11.2364)
    heights = (1.73145, 4.00944, 8.09892, 4.84053, 10.0071)
    return Body(
        name="darknet19",
        early=nn.Sequential(_conv(3, 32, 3), *_stage(64, 1), *_stage(128, 3), *_stage(256, 3)),
        middle=nn.Sequential(*_stage(512, 5)),
        deep=nn.Sequential(*_stage(1024, 5), _conv(1024, 1024, 3), _conv(1024, 1024, 3)),
        passthrough=nn.Sequential(_conv(512, 64, 1), nn.PixelUnshuffle(2)),
        fuse=_conv(1280, 1024, 3),
        width=1024,
        stride=32,
        anchors=tuple((32 * w, 32 * h) for w, h in zip(widths, heights, strict=True)),
    )


BODIES: dict[str, Callable[[], Body]] = {"compact": compact, "darknet19": darknet19}


def _stage(width: int, depth: int) -> list[nn.Module]:
    """Halve the map, then alternate 3 x 3 convolutions with 1 x 1 bottlenecks."""
    half = width // 2
    layers = [
        _conv(width, half, 1) if index % 2 else _conv(half, width, 3) for index in range(depth)
    ]
    return [nn.MaxPool2d(2), *layers]


def _conv(inputs: int, outputs: int, kernel: int, dilation: int = 1) -> nn.Sequential:
    padding = dilation * (kernel // 2)
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding=padding, dilation=dilation, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.1, inplace=True),
    )

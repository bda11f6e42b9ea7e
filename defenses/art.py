"""ART's preprocessors. They work in NumPy, so attacks reach through them by BPDA."""

from functools import partial
from typing import Annotated, Any

import torch
from art.defences.preprocessor import FeatureSqueezing, JpegCompression, SpatialSmoothing
from pydantic import Field
from torch import Tensor

from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.preprocessed import Locality, Preprocessed
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense


class _ArtDefense(Defense):
    def __init__(self, preprocessor: Any, name: str, locality: Locality) -> None:
        self._transform, self._name, self._locality = partial(_run, preprocessor), name, locality

    def build(self, detector: Detector, context: Context) -> Detector:
        return Preprocessed(detector, self._transform, self._name, self._locality)


class Jpeg(_ArtDefense):
    """Dziugaite, Ghahramani and Roy, 2016."""

    def __init__(self, quality: Annotated[int, Field(ge=1, le=100)] = 50) -> None:
        compression = JpegCompression((0, 1), quality, channels_first=True)
        # Colour is coded in blocks of 16 pixels, and interpolated across their edges.
        super().__init__(compression, f"jpeg:quality={quality}", Locality(reach=17, block=16))


class Smoothing(_ArtDefense):
    """Xu, Evans and Qi, 2018."""

    def __init__(self, window: Annotated[int, Field(ge=1, le=31)] = 3) -> None:
        median = SpatialSmoothing(window, channels_first=True, clip_values=(0, 1))
        super().__init__(median, f"smoothing:window={window}", Locality(reach=window // 2))


class Squeezing(_ArtDefense):
    """Xu, Evans and Qi, 2018."""

    def __init__(self, bits: Annotated[int, Field(ge=1, le=8)] = 4) -> None:
        super().__init__(
            FeatureSqueezing((0, 1), bits), f"squeezing:bits={bits}", Locality(reach=0)
        )


def _run(preprocessor: Any, images: Tensor) -> Tensor:
    return torch.from_numpy(preprocessor(images.numpy(force=True))[0])

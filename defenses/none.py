"""The baseline that every defense is compared with."""

from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Defense


class NoDefense(Defense):
    def build(self, detector: Detector, context: Context) -> Detector:
        return detector

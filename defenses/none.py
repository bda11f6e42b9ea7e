"""The baseline that every defense is compared with."""

from benchmark.context import Context
from benchmark.contracts import Defense
from benchmark.detectors.base import Detector


class NoDefense(Defense):
    def build(self, detector: Detector, context: Context) -> Detector:
        return detector

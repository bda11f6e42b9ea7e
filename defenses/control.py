"""The extra training that Ad-YOLO gets, with no patches. It shows what that alone is worth."""

from benchmark.context import Context
from benchmark.contracts import Defense
from benchmark.detectors.base import Detector, trainable, why_untrainable


class Control(Defense):
    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)

    def build(self, detector: Detector, context: Context) -> Detector:
        return context.train(trainable(detector), context.suite.defense_training)

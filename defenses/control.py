"""The extra training that Ad-YOLO gets, with no patches. It shows what that alone is worth."""

from patchbench.benchmark.detectors.base import Detector, trainable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Retraining


class Control(Retraining):
    def build(self, detector: Detector, context: Context) -> Detector:
        return context.train(trainable(detector), context.suite.defense_training)

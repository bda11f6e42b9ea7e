"""The extra training that Ad-YOLO gets, with no patches. It shows what that alone is worth."""

from benchmark.context import Context
from benchmark.contracts import Retraining, Setup
from benchmark.detectors.base import Detector, trainable
from benchmark.steps import Cost


class Control(Retraining):
    def cost(self, setup: Setup) -> Cost:
        return Cost.of_training(setup.context.suite, setup.context.suite.defense_training)

    def build(self, detector: Detector, context: Context) -> Detector:
        return context.train(trainable(detector), context.suite.defense_training)

"""The forms of a detector that the manual describes, and that my_detector.py lacks."""

import patchbench


class Learning(patchbench.Trainable):
    def __init__(self, defense="none"):
        super().__init__()
        self.network = patchbench.load(defense)
        self.classes = self.network.classes

    def candidates(self, images):
        return self.network.candidates(images)

    def loss(self, images, truths):
        return self.network.loss(images, truths)

    def with_class(self, name):
        grown = Learning()
        grown.network = self.network.with_class(name)
        grown.classes = grown.network.classes
        return grown


class BoxesOnly(patchbench.Detector):
    classes = ("person",)

    def __init__(self):
        super().__init__()
        self.network = patchbench.load()

    def detect(self, images, scoring):
        return [found[found.labels == "person"] for found in self.network.detect(images, scoring)]

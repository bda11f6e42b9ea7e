"""A detector of your own. Try: patchbench check examples/my_detector.py:Mirrored"""

import torch

import patchbench


class Mirrored(patchbench.Differentiable):
    """The shipped network, run on each image and on its mirror image.

    `candidates` is all that it needs: NMS and the score floor belong to the suite.
    """

    classes = ("person",)

    def __init__(self):
        super().__init__()
        self.network = patchbench.load("none")

    def candidates(self, images):
        plain, flipped = self.network.candidates(images), self.network.candidates(images.flip(3))
        left, top, right, bottom = flipped.boxes.unbind(2)
        width = images.shape[3]
        restored = torch.stack([width - right, top, width - left, bottom], dim=2)
        person = self.network.classes.index("person")
        logits = torch.cat([plain.score_logits(person), flipped.score_logits(person)], dim=1)
        boxes = torch.cat([plain.boxes, restored], dim=1)
        return patchbench.Candidates.from_scores(boxes, logits.sigmoid()[..., None])

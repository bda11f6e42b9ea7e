"""Ultralytics' YOLO detectors. Their .pt files are pickles, which can run code as they load."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from torch import Tensor
from torch.nn.functional import one_hot
from torchvision.ops import box_convert

from benchmark.data.dataset import class_name
from benchmark.detectors.base import Differentiable
from benchmark.detectors.candidates import Candidates
from benchmark.errors import UserError, blaming, require
from benchmark.hashing import digest


class Ultralytics(Differentiable):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.classes = tuple(class_name(model.names[index]) for index in range(len(model.names)))
        self.identity = digest(str(model))

    def candidates(self, images: Tensor) -> Candidates:
        output = self.model(images.contiguous())[0]
        if getattr(self.model.model[-1], "end2end", False):  # Rows of a box, a score and a class.
            scores = output[..., 4:5] * one_hot(output[..., 5].long(), len(self.classes))
            return Candidates.from_scores(output[..., :4], scores)
        rows = output.transpose(1, 2)
        return Candidates.from_scores(box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:])


def load_ultralytics(weights: Path) -> Ultralytics:
    if not weights.is_file():  # Ultralytics would download a pickle of that name.
        raise UserError(f"There is no file {weights}.")
    require("ultralytics", "ultralytics")
    from ultralytics import YOLO

    with blaming(
        f"{weights} is not an Ultralytics model", RuntimeError, TypeError, UnpicklingError, EOFError
    ):
        model: Any = YOLO(str(weights)).model
    if type(model).__name__ != "DetectionModel":
        raise UserError(f"{weights} is not a YOLO detection model.")
    return Ultralytics(model.float()).eval()

"""Ultralytics' YOLO detectors. Their .pt files are pickles, which can run code as they load."""

from pathlib import Path
from pickle import UnpicklingError
from typing import Any

from packaging.version import Version
from torch import Tensor
from torch.nn.functional import one_hot, pad
from torchvision.ops import box_convert

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error, require
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.data.frames import GREY
from patchbench.benchmark.detectors.base import Differentiable
from patchbench.benchmark.detectors.candidates import Candidates

# Before 8.4.113, the NMS-free head is cut off from the gradient. Before 8.4.142, it is YOLO26's
# default head, so that the same file gives other boxes.
OLDEST = "8.4.142"


class Ultralytics(Differentiable):
    family = "Ultralytics"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model: Any = model
        self.classes = tuple(class_name(model.names[index]) for index in range(len(model.names)))
        self.identity = digest(str(model))

    def candidates(self, images: Tensor) -> Candidates:
        # Our images are multiples of 32, but P6 models need 64. Boxes keep their coordinates.
        below, right = (-side % int(self.model.stride.max()) for side in images.shape[2:])
        output = self.model(pad(images, (0, right, 0, below), value=GREY / 255).contiguous())[0]
        if getattr(self.model.model[-1], "end2end", False):  # Rows of a box, a score and a class.
            scores = output[..., 4:5] * one_hot(output[..., 5].long(), len(self.classes))
            return Candidates.from_scores(output[..., :4], scores)
        rows = output.transpose(1, 2)
        return Candidates.from_scores(box_convert(rows[..., :4], "cxcywh", "xyxy"), rows[..., 4:])


def load_ultralytics(weights: Path) -> Ultralytics:
    if not weights.is_file():  # Ultralytics would download a pickle of that name.
        raise UserError(f"There is no file {weights}.")
    require("ultralytics", "ultralytics")
    from ultralytics import YOLO, __version__

    if Version(__version__) < Version(OLDEST):
        raise UserError(
            f"Ultralytics {__version__} is too old. Run: pip install 'ultralytics>={OLDEST}'"
        )
    with as_user_error(
        f"{weights} is not an Ultralytics model", RuntimeError, TypeError, UnpicklingError, EOFError
    ):
        model: Any = YOLO(str(weights)).model
    if type(model).__name__ != "DetectionModel":
        raise UserError(f"{weights} is not a YOLO detection model.")
    return Ultralytics(model.float()).eval()

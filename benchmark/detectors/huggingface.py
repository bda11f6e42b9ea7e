"""DETR and its relatives from Hugging Face, run at the suite's image size."""

from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.functional import interpolate, logsigmoid
from torchvision.ops import box_convert
from torchvision.transforms.v2.functional import normalize

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error, require
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.detectors.base import Differentiable
from patchbench.benchmark.detectors.candidates import Candidates
from patchbench.benchmark.detectors.layers import fold_convolutions


class HuggingFace(Differentiable):
    family = "HuggingFace"
    half_precision = True

    def __init__(self, model: Any, processor: Any) -> None:
        super().__init__()
        self.model: Any = model
        names = {int(index): class_name(name) for index, name in model.config.id2label.items()}
        self._kept = [index for index in sorted(names) if names[index] != "n/a"]
        self.classes, self._labels = tuple(names[index] for index in self._kept), len(names)
        scaled = getattr(processor, "do_normalize", False)
        self._scaling = [list(processor.image_mean), list(processor.image_std)] if scaled else None
        # Some, such as RT-DETR, were made for one size alone.
        size = [processor.size.get(side) for side in ("height", "width")]
        self._size = size if all(size) else None
        self.identity = digest(model.config.model_type, self._scaling, self._size)
        self.depends_on = digest(model.config.to_json_string())

    def speed_up(self, dtype: torch.dtype) -> None:
        """Only a ResNet is known to register its layers in the order that they run."""
        if "resnet" in str(getattr(self.model.config, "backbone_config", "")):
            fold_convolutions(self.model.base_model.backbone, dtype)

    def candidates(self, images: Tensor) -> Candidates:
        pixels = interpolate(images, self._size, mode="bilinear") if self._size else images
        output = self.model(
            pixel_values=normalize(pixels, *self._scaling) if self._scaling else pixels
        )
        height, width = images.shape[2:]
        boxes = box_convert(output.pred_boxes.float(), "cxcywh", "xyxy")
        boxes = boxes * images.new_tensor([width, height] * 2)
        kept = torch.tensor(self._kept, device=images.device)
        if output.logits.shape[2] > self._labels:  # The extra column is "no object".
            return Candidates.from_softmax(boxes, output.logits, kept)
        return Candidates.from_log_scores(boxes, logsigmoid(output.logits[..., kept].float()))


def load_huggingface(name: str) -> HuggingFace:
    """`name` is a model on the hub, or a folder. Only safetensors load, and no code."""
    require("hf", "transformers", "timm")
    import transformers

    transformers.logging.disable_progress_bar()
    with as_user_error(f"hf:name={name}", SafetensorError, RuntimeError):
        model, report = transformers.AutoModelForObjectDetection.from_pretrained(
            name, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
        processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{name} lacks the weights {missing[0]}, so it is not a trained detector.")
    return HuggingFace(model, processor).eval()

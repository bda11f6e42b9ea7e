"""YOLOv2 weight files: half-precision safetensors, with a card that says how they were made."""

from pathlib import Path
from typing import Any, Literal

import pooch
import safetensors.torch
import torch
from pydantic import BaseModel
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import BodyName
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.formats.voc import VOC_CLASSES
from patchbench.benchmark.detectors.base import Learner
from patchbench.benchmark.detectors.networks import BODIES, compact
from patchbench.benchmark.detectors.seen import Seen, seen_by, set_seen
from patchbench.benchmark.detectors.yolov2 import YOLOv2

M0 = SHIPPED / "m0.safetensors"

_CARD = "patchbench"
_IMAGENET_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
_IMAGENET_SHA256 = "80c49dee3da4822c009c5a7fe591e9223c5a2cfcf95a4067ca4dfb5a7b89c612"


class Card(BaseModel):
    """`recipe["start"]` is the fingerprint of the detector that training began from.

    A network that is no YOLOv2 has no `body`. `seen` is all that it was trained on, in this
    training and in earlier ones.
    """

    format: Literal[1] = 1
    body: BodyName | None
    classes: tuple[str, ...]
    recipe: dict[str, Any]
    scores: dict[str, float | None] = {}
    seen: tuple[Seen, ...] = ()

    def trained_on(self) -> tuple[Seen, ...]:
        """Without `seen`, the recipe still names the data of the last training."""
        named = self.recipe.get("data", {}).items()
        return self.seen or tuple(Seen(name=name, fingerprint=value) for name, value in named)


def untrained(body: str, target: str, seed: int, downloads: Path) -> YOLOv2:
    """Where training starts: the compact body from ImageNet's weights, Darknet-19 from noise."""
    imagenet = None
    if body == "compact":
        with as_user_error(f"Cannot download {_IMAGENET_URL}"):
            file = pooch.retrieve(
                _IMAGENET_URL, _IMAGENET_SHA256, "resnet18.safetensors", downloads
            )
        imagenet = safetensors.torch.load_file(file)
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        classes = tuple(dict.fromkeys((*VOC_CLASSES, target)))
        return YOLOv2(compact(imagenet) if imagenet else BODIES[body](), classes)


def save_weights(model: Learner, path: Path, card: Card | None = None) -> None:
    tensors = {
        name: _stored(tensor, model.stored_as) for name, tensor in model.state_dict().items()
    }
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise FloatingPointError("training diverged: lower the suite's learning rate")
    card = card and card.model_copy(update={"seen": card.seen or seen_by(model)})
    metadata = {_CARD: card.model_dump_json()} if card else None
    write_atomically(path, safetensors.torch.save(tensors, metadata))


def load_weights(model: nn.Module, path: Path) -> None:
    """If the file has a card, the model also learns what the weights were trained on."""
    with as_user_error(
        f"{path} does not hold this detector's weights", SafetensorError, RuntimeError
    ):
        model.load_state_dict(safetensors.torch.load(path.read_bytes()))
        if text := _card_text(path):
            set_seen(model, Card.model_validate_json(text).trained_on())


def read_card(path: Path) -> Card:
    subject = f"{path} is not a weights file from `patchbench train`"
    with as_user_error(subject, SafetensorError):
        return Card.model_validate_json(_card_text(path) or "{}")


def load_yolov2(weights: Path = M0) -> YOLOv2:
    card = read_card(weights)
    if card.body is None:
        raise UserError(f"{weights} holds a defense's own network, and not a YOLOv2.")
    model = YOLOv2(BODIES[card.body](), card.classes)
    load_weights(model, weights)
    model.recipe = card.recipe
    return model.eval()


def _card_text(path: Path) -> str | None:
    with safe_open(path, "pt") as file:
        metadata: dict[str, str] = file.metadata() or {}
    return metadata.get(_CARD)


def _stored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor.to(dtype) if tensor.is_floating_point() else tensor).cpu().contiguous()

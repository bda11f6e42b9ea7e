"""The sections of a suite: the threat model, the scoring rules and the budgets."""

import unicodedata
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    model_validator,
)

from patchbench.benchmark.core.limits import BATCH, PATCH_SIDE, REPEATS, STEPS


def class_name(label: str) -> str:
    """One spelling per class, since classes match by name."""
    name = " ".join(unicodedata.normalize("NFKC", label).lower().split())
    return "person" if name.startswith("pasperson") else name


APRule = Literal["voc", "voc07", "coco"]
# Where patches go. Only the first is the suite's own threat model, and counts for a rank.
Position = Literal["person", "image", "background", "torso", "per-image"]
POSITIONS: dict[Position, str] = {
    "person": "",
    "image": "one patch per image",
    "background": "on the background",
    "torso": "over the torso",
    "per-image": "fitted to each image",
}
BodyName = Literal["compact", "darknet19"]
ClassName = Annotated[str, AfterValidator(class_name)]
Fraction = Annotated[float, Field(ge=0, le=1)]
ImageSide = Annotated[int, Field(ge=32, le=2048, multiple_of=32)]
Steps = Annotated[int, Field(gt=0, le=STEPS)]
Batch = Annotated[int, Field(gt=0, le=BATCH)]


class Settings(BaseModel):
    """Immutable, and strict about misspelt keys."""

    in_format_1: ClassVar[str] = ""  # The names of the settings that it had then.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def identity(self) -> dict[str, Any]:
        """Its part in a board's id. A setting that format 1 lacked counts only once it is changed,
        so that adding one moves no board."""
        fields = type(self).model_fields
        return {
            name: [part.identity() for part in value] if name == "stages" else value
            for name, value in self
            if name in self.in_format_1.split() or value != fields[name].default
            if not fields[name].exclude
        }


class Threat(Settings):
    """What an attacker may do. Each range is drawn from uniformly, for every box."""

    in_format_1 = (
        "target scale lift rotation contrast brightness noise perspective blur lighting "
        "printable jpeg palette"
    )
    target: ClassName = "person"
    scale: Annotated[float, Field(gt=0, le=1)] = 0.2
    lift: Annotated[float, Field(ge=-0.5, le=0.5)] = 0.1
    rotation: Annotated[float, Field(ge=0, le=180)] = 20
    contrast: Fraction = 0.2
    brightness: Fraction = 0.1
    noise: Fraction = 0.1
    perspective: Annotated[float, Field(ge=0, le=0.3)] = 0
    blur: Annotated[float, Field(ge=0, le=1.5)] = 0
    lighting: Annotated[float, Field(ge=0, le=0.5)] = 0
    printable: bool = False
    jpeg: Annotated[int, Field(ge=1, le=100)] | None = None
    palette: str | None = None
    scale_jitter: Annotated[float, Field(ge=0, le=0.9)] = 0
    shift: Annotated[float, Field(ge=0, le=0.5)] = 0
    lone_patch: bool = False
    antialias: bool = False
    sideways: Annotated[float, Field(ge=-0.5, le=0.5)] = 0
    anywhere: bool = False


# What each named threat model adds to a suite's own.
THREATS: dict[str, dict[str, object]] = {
    "digital": {},
    "moved": {"anywhere": True},
    "physical": {"perspective": 0.15, "blur": 1.0, "lighting": 0.15, "printable": True, "jpeg": 75},
}


class Scoring(Settings):
    """The suite's rules for detecting and scoring, as `detect` is given them."""

    in_format_1 = "image_size score_floor nms_iou match_iou ap_rule threshold"
    image_size: ImageSide = 416
    score_floor: Fraction = 0.01
    nms_iou: Fraction = 0.45
    match_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    ap_rule: APRule = "voc"
    threshold: Fraction = 0.5
    max_boxes: Annotated[int, Field(ge=1, le=1000)] | None = None
    fppi: PositiveFloat | None = None
    # The threat's, for detectors: with no floor, it is the one class that they give in full.
    target: ClassName = Field(default="person", exclude=True)


ProtocolNumber = Literal[1, 2]
# What each protocol sets. Protocol 1 is the paper's, and its values are the fields' defaults.
PROTOCOLS: dict[int, dict[str, dict[str, object]]] = {
    1: {
        "threat": {
            "noise": 0.1,
            "scale_jitter": 0,
            "shift": 0,
            "lone_patch": False,
            "antialias": False,
        },
        "scoring": {"score_floor": 0.01, "max_boxes": None, "fppi": None},
    },
    2: {
        "threat": {
            "noise": 0,
            "scale_jitter": 0.2,
            "shift": 0.1,
            "lone_patch": True,
            "antialias": True,
        },
        "scoring": {"score_floor": 0, "max_boxes": 100, "fppi": 0.1},
    },
}


class Fitting(Settings):
    """The optimiser of the shared attack loop."""

    in_format_1 = (
        "steps batch resolution rate schedule amsgrad median nps_weight tv_weight tv_floor"
    )
    steps: Steps = 2000
    batch: Batch = 4
    resolution: Annotated[int, Field(ge=2, le=PATCH_SIDE)] = 48
    rate: PositiveFloat = 0.25
    schedule: Literal["cosine", "constant", "stepped"] = "cosine"
    amsgrad: bool = False
    median: Literal[1, 3, 5, 7] = 1
    nps_weight: NonNegativeFloat = 0.01
    tv_weight: NonNegativeFloat = 2.5
    tv_floor: NonNegativeFloat = 0.1
    starts: Annotated[int, Field(ge=1, le=100)] = 4


class PatchSet(Settings):
    """Inria-Patch: `runs` fits against each of M0 to M`rounds`. Each model's last goes to P1."""

    in_format_1 = "rounds runs steps"
    rounds: Annotated[int, Field(ge=0, le=20)] = 3
    runs: Annotated[int, Field(ge=2, le=100)] = 5
    steps: Steps = 800


class Stage(Settings):
    in_format_1 = "size steps"
    size: ImageSide
    steps: Steps


class Training(Settings):
    """A run of the shared training loop: one learning-rate schedule over all the stages."""

    in_format_1 = "stages batch rate weight_decay freeze_early i0_repeats"
    stages: Annotated[tuple[Stage, ...], Field(min_length=1)]
    batch: Batch = 16
    rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.05
    freeze_early: bool = True
    i0_repeats: Annotated[int, Field(ge=0, le=REPEATS)] = 2
    zoom: Annotated[float, Field(ge=0.25, le=4)] = 1

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @model_validator(mode="after")
    def _within_the_limit(self) -> Self:
        if self.steps > STEPS:
            raise ValueError(f"its stages have {self.steps:,} steps, over the limit of {STEPS:,}")
        return self

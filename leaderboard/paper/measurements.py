"""What the report needs besides the grid's records."""

from typing import Any, Literal

from pydantic import BaseModel

FILE = "measurements.json"


class BuildCost(BaseModel):
    """What it takes to get a model from M0. Seconds are those measured when each part was built.

    `serial_steps` counts the stages that must wait for one another, with a round's fits as one.
    """

    training_seconds: float
    prior_training_seconds: float
    fitting_seconds: float
    serial_steps: int
    latency_ms: float

    @property
    def total_seconds(self) -> float:
        return self.training_seconds + self.prior_training_seconds + self.fitting_seconds


class Measurements(BaseModel):
    """Dictionaries are keyed by defense. `curves` has precision at recalls of 0 to 100%."""

    format: Literal[1] = 1
    all_classes_name: str | None
    all_classes_images: int
    class_ap: dict[str, dict[str, float | None]]
    costs: dict[str, BuildCost]
    curves: dict[str, list[float]]
    recipes: dict[str, dict[str, Any]]
    patch_set_steps: int
    skipped: dict[str, str]
    photos: bool


def model_names(rounds: int) -> dict[str, str]:
    """From each defense to the paper's name for it, in the order that they are built."""
    trained = {f"m{n}" if n <= 3 else f"advtrain:rounds={n}": f"M{n}" for n in range(1, rounds + 1)}
    return {"none": "M0", **trained, "adyolo": "Ad-YOLO", "control": "Control"}

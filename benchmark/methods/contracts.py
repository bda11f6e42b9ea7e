"""The attack and defense contracts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel
from torch import Tensor

from patchbench.benchmark.config.settings import Siting
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.detectors.base import Detector, why_untrainable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.steps import Cost, Step
from patchbench.benchmark.optim.fitting import History
from patchbench.benchmark.threat.patches import accepted, load_patch, save_patch


@dataclass(frozen=True)
class Setup:
    """What steps are planned from. The undefended detector may itself be still to train:
    `stand_in` has its shape, and only a running step may call `detector`."""

    stand_in: Detector
    detector: Callable[[], Detector]
    context: Context
    needs: tuple[Step, ...]


class Method:
    """What attacks and defenses can say before they run. All of it is optional.

    `version` goes into the records of an attack, and is raised when its recipe changes.
    """

    version: int = 1

    def unsupported(self, detector: Detector) -> str | None:
        """Why this cannot work on the undefended `detector`, if it cannot."""
        return None

    def needs(self, setup: Setup) -> Sequence[Step]:
        """Stored work that can run side by side, or that other cells share."""
        return ()

    def cost(self, setup: Setup) -> Cost:
        """Of the stored work that is left after that."""
        return Cost()


class Defense(Method, ABC):
    @abstractmethod
    def build(self, detector: Detector, context: Context) -> Detector:
        """The defended detector. `detector` itself must be left as it is."""


class Retraining(Defense):
    """A defense that trains the detector further. In a stack, it is applied first."""

    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)


@dataclass(frozen=True)
class Victim:
    undefended: Detector
    defended: Detector


@dataclass(frozen=True)
class Patches:
    """What an attack hands back: none, one or many squares of 3 x N x N in [0, 1].

    `blind` says that no gradient led through the defense, so they were fitted without it.
    """

    pixels: Sequence[Tensor]
    history: History | None = None
    siting: Siting = "person"
    blind: bool = False

    def accepted(self, maker: str) -> "Patches":
        return replace(self, pixels=[accepted(patch, maker) for patch in self.pixels])

    def save(self, folder: Path) -> None:
        for index, patch in enumerate(self.pixels):
            save_patch(patch, folder / f"{index}.png")
        about = _About(**vars(self), count=len(self.pixels))
        write_atomically(folder / "about.json", about.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> "Patches":
        about = _About.model_validate_json((folder / "about.json").read_bytes())
        pixels = [load_patch(folder / f"{index}.png") for index in range(about.count)]
        return cls(pixels, about.history, about.siting, about.blind)


class _About(BaseModel):
    count: int
    history: History | None
    siting: Siting
    blind: bool


class Attack(Method, ABC):
    @abstractmethod
    def fit(self, victim: Victim, context: Context) -> Patches: ...

"""The attack and defense contracts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import BaseModel

from patchbench.benchmark.config.settings import POSITIONS, Position
from patchbench.benchmark.core.errors import UserError, unknown_name
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.detectors.base import Detector, why_untrainable
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.steps import Step
from patchbench.benchmark.optim.fitting import History
from patchbench.benchmark.threat.patches import Patch, accepted, load_saved, save_patch


@dataclass(frozen=True)
class Setup:
    """What steps are planned from. The undefended detector may itself be still to train:
    `stand_in` has its shape, and only a running step may call `detector`."""

    stand_in: Detector
    detector: Callable[[], Detector]
    context: Context
    needs: tuple[Step, ...]


class Method:
    """What an attack or a defense can say before it runs. All of it is optional.

    `version` goes into an attack's records. Raise it when the recipe changes: a board ranks only
    the rows that have met the newest version on it.
    """

    version: int = 1

    def unsupported(self, detector: Detector) -> str | None:
        """A sentence on why this cannot work on the undefended `detector`, or None if it can."""
        return None

    def needs(self, setup: Setup) -> Sequence[Step]:
        """For built-ins: parts of its work that a cluster could run side by side, or that other
        cells share. Leaving one out costs only time, since the store has it made on demand."""
        return ()


class Defense(Method, ABC):
    """A plugin need not inherit from this: any class with `build` is a defense."""

    @abstractmethod
    def build(self, detector: Detector, context: Context) -> Detector:
        """Return the defended detector: a wrapper that holds `detector`, or a trained copy.

        It may learn from all that `context` offers, and must leave `detector` as it is. It is
        called in every process that needs the defense, and must give the same result for the same
        context, so costly work belongs in `context.train` or `context.store`.
        """


class Retraining(Defense):
    """A defense that needs a `Trainable` detector, and trains it further. A stack applies it first,
    wherever it stands."""

    def unsupported(self, detector: Detector) -> str | None:
        return why_untrainable(detector)


@dataclass(frozen=True)
class Victim:
    """The suite's own detector, and the defense built on it. The patch is scored on the second."""

    undefended: Detector
    defended: Detector


@dataclass(frozen=True)
class Patches:
    """What an attack hands back: none, one or many float pictures of 3 x H x W, RGB in [0, 1].

    An oblong gets the area of the threat's square. A fourth channel is alpha, for a patch that
    covers less than it may. In place of a picture, `BySize` gives one for each size of person.
    Of many, each image wears one at random. With `names`, each is scored alone instead, and the
    strongest stands for the attack.

    With a `position` of "torso" the picture is a tile, and with "background" it is worn by nobody.
    Those are other threat models, so they never change a rank.

    `history` is the loss curve of the run that made them.
    With `without_gradient`, none led through the defense, so they were fitted without it.
    """

    pixels: Sequence[Patch]
    history: History | None = None
    position: Position = "person"
    without_gradient: bool = False
    names: Sequence[str] = ()

    def accepted(self, maker: str) -> "Patches":
        if self.position not in POSITIONS:
            raise UserError(f"{maker}: {unknown_name('position', self.position, POSITIONS)}")
        if self.names and not len(self.pixels) == len(self.names) == len({*self.names}):
            raise UserError(f"{maker} must give each of its patches a name of its own, or none.")
        return replace(self, pixels=[accepted(patch, maker) for patch in self.pixels])

    def save(self, folder: Path) -> None:
        for index, patch in enumerate(self.pixels):
            save_patch(patch, folder / f"{index}.png")
        about = _About(**vars(self), count=len(self.pixels))
        write_atomically(folder / "about.json", about.model_dump_json().encode())

    @classmethod
    def load(cls, folder: Path) -> "Patches":
        about = _About.model_validate_json((folder / "about.json").read_bytes())
        pixels = [load_saved(folder / f"{index}.png") for index in range(about.count)]
        return cls(pixels, about.history, about.position, about.without_gradient, about.names)


class _About(BaseModel):
    count: int
    history: History | None
    position: Position
    without_gradient: bool
    names: list[str]


class Attack(Method, ABC):
    """A plugin need not inherit from this: any class with `fit` is an attack."""

    @abstractmethod
    def fit(self, victim: Victim, context: Context) -> Patches:
        """Return the patches, made from `context.i0` and `context.seed` alone.

        A plugin may return a tensor, or a list of them. The harness rounds them to 8 bits, and
        does all the pasting and scoring, so an attack cannot exceed the threat model.
        """

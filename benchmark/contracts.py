"""The attack and defense contracts."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from benchmark.context import Context
from benchmark.detectors.base import Detector, why_untrainable
from benchmark.fitting import History
from benchmark.settings import Siting
from benchmark.steps import Cost, Step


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


class Attack(Method, ABC):
    @abstractmethod
    def fit(self, victim: Victim, context: Context) -> Patches: ...

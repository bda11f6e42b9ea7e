"""The attack and defense contracts."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from benchmark.context import Context
from benchmark.detectors.base import Detector
from benchmark.fitting import History


class Defense(ABC):
    def unsupported(self, detector: Detector) -> str | None:
        """Why this defense cannot work on `detector`, if it cannot."""
        return None

    @abstractmethod
    def build(self, detector: Detector, context: Context) -> Detector:
        """The defended detector. `detector` itself must be left as it is."""


@dataclass(frozen=True)
class Victim:
    undefended: Detector
    defended: Detector


@dataclass(frozen=True)
class Patches:
    """What an attack hands back: none, one or many squares of 3 x N x N in [0, 1]."""

    pixels: Sequence[Tensor]
    history: History | None = None


class Attack(ABC):
    def unsupported(self, detector: Detector) -> str | None:
        """Why this attack cannot work on `detector`, if it cannot."""
        return None

    @abstractmethod
    def fit(self, victim: Victim, context: Context) -> Patches: ...

"""The unit of work: what it needs first, and roughly what it costs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from patchbench.benchmark.config.settings import Training
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.scoring.records import Failure, StoredCell

# The cost of one image, in forward passes over a square one. Photographs fill about 3/4 of it.
_FITTING, _TRAINING, _SCORING = 1.3, 2.9, 0.9

Ending = Failure | StoredCell | None  # How a step went. Only a cell's last gives a result.


@dataclass(frozen=True)
class Cost:
    """Forward passes of one image, in the fast precision and in float32."""

    fast: float = 0
    exact: float = 0

    @classmethod
    def of_fitting(cls, suite: Suite, steps: int) -> "Cost":
        return cls(fast=_FITTING * suite.fitting.batch * steps)

    @classmethod
    def of_training(cls, suite: Suite, recipe: Training) -> "Cost":
        squares = sum(s.steps * (s.size / suite.scoring.image_size) ** 2 for s in recipe.stages)
        return cls(fast=_TRAINING * recipe.batch * squares)

    @classmethod
    def of_scoring(cls, images: int) -> "Cost":
        return cls(exact=_SCORING * images)

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.fast + other.fast, self.exact + other.exact)


@dataclass(frozen=True, eq=False)
class Step:
    """Steps of one `name` are one step. `run` keeps its result in the store, so that a second
    call, in any process, only reads it."""

    name: str
    run: Callable[[], object]
    cost: Cost
    needs: tuple["Step", ...] = ()

    def failed_need(self, endings: Mapping[str, Ending]) -> Failure | None:
        ended = (endings[need.name] for need in self.needs)
        return next((ending for ending in ended if isinstance(ending, Failure)), None)


def in_order(goals: Iterable[Step]) -> list[Step]:
    """The goals and all that they need, each once, and after what it needs."""
    ordered: dict[str, Step] = {}

    def visit(step: Step) -> None:
        if step.name not in ordered:
            for need in step.needs:
                visit(need)
            ordered[step.name] = step

    for goal in goals:
        visit(goal)
    return list(ordered.values())

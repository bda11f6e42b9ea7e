"""The unit of work: what it needs first, and roughly what it costs."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from patchbench.benchmark.config.settings import Training
from patchbench.benchmark.config.suite import Suite

# The cost of one image, in forward passes over a square one. Photographs fill about 3/4 of it.
_FITTING, _TRAINING, _SCORING = 1.3, 2.9, 0.9


@dataclass(frozen=True)
class Cost:
    """Forward passes of one image, in the fast precision and in float32."""

    fast: float = 0
    exact: float = 0

    @classmethod
    def of_fitting(cls, suite: Suite, times: int = 1) -> "Cost":
        return cls(fast=_FITTING * suite.fitting.batch * suite.fitting.steps * times)

    @classmethod
    def of_training(cls, suite: Suite, recipe: Training) -> "Cost":
        squares = sum(s.steps * (s.size / suite.scoring.image_size) ** 2 for s in recipe.stages)
        return cls(fast=_TRAINING * recipe.batch * squares)

    @classmethod
    def of_scoring(cls, images: int) -> "Cost":
        return cls(exact=_SCORING * images)


@dataclass(frozen=True, eq=False)
class Step:
    """Steps of one `name` are one step. `run` keeps its result in the store, so that a second
    call, in any process, only reads it."""

    name: str
    run: Callable[[], object]
    needs: tuple["Step", ...] = ()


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

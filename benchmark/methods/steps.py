"""The unit of work: what it needs first, and roughly what it costs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from patchbench.benchmark.config.settings import Training
from patchbench.benchmark.config.suite import Suite

# The cost of one image, in forward passes over a square one. Photographs fill about 3/4 of it.
_FITTING, _TRAINING, _SCORING = 1.3, 2.9, 0.9
_CLOSE_UPS = 0.2, 0.3, 0.45  # The same for a close-up of each size, against a photograph.


@dataclass(frozen=True)
class Cost:
    """Forward passes of one image, in the fast precision and in float32."""

    fast: float = 0
    exact: float = 0

    @classmethod
    def of_fitting(cls, suite: Suite, sizes: Sequence[int] = (), times: int = 1) -> "Cost":
        share = times * fmean([_CLOSE_UPS[size] for size in sizes] or [1])
        return cls(fast=_FITTING * share * suite.fitting.batch * suite.fitting.steps)

    @classmethod
    def of_training(cls, suite: Suite, recipe: Training) -> "Cost":
        squares = sum(s.steps * (s.size / suite.scoring.image_size) ** 2 for s in recipe.stages)
        return cls(fast=_TRAINING * recipe.batch * squares)

    @classmethod
    def of_scoring(cls, images: int, exact: bool = True) -> "Cost":
        return cls(exact=_SCORING * images) if exact else cls(fast=_SCORING * images)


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

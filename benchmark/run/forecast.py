"""A graph's steps, with what is stored already and how long the rest should take."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.store import NotStoredError
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.latency import detection_seconds
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.run.graph import Graph, attempt
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.scoring.records import Failure


@dataclass(frozen=True)
class Forecast:
    """`seconds` is for one device like this machine's, and `reason` is why a cell cannot run."""

    step: str
    cached: bool = False
    seconds: float = 0
    reason: str | None = None


def forecast(job: Job, cells: Sequence[Cell]) -> list[Forecast]:
    """A step is cached if it runs to its end on a store that cannot be written."""
    job = job.pinned(cells)
    job.splits.check()
    probing = replace(job, store=replace(job.store, read_only=True))
    graph = Graph(probing, cells)
    bench, side = graph.bench, job.suite.scoring.image_size
    images = torch.full((2, 3, side, side), 0.5, device=bench.compute.device)

    def forward(detector: Detector, compute: Compute) -> float:
        return detection_seconds([detector], images, job.suite.scoring, compute, repeats=3)[0]

    @cache
    def scoring_pass(defense: Spec | None) -> float:
        try:
            return forward(
                bench.defended(defense) if defense else bench.stand_in, bench.compute.exact
            )
        except NotStoredError:
            return scoring_pass(None)

    fitting_pass = cache(lambda: forward(bench.stand_in, bench.stand_in.precision(bench.compute)))
    forecasts = []
    for name, step in graph.steps.items():
        if not isinstance(attempt(step), Failure):
            forecasts.append(Forecast(name, cached=True))
        else:
            scoring = step.cost.exact * scoring_pass(graph.defense_of.get(name))
            forecasts.append(Forecast(name, seconds=step.cost.fast * fitting_pass() + scoring))
    return forecasts + [
        Forecast(f"Score {cell.attack} against {cell.defense}", reason=reason)
        for cell, reason in graph.unsupported.items()
    ]

"""A graph's steps, with what is stored already and how long the rest should take."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import explain
from patchbench.benchmark.core.store import NotStoredError
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.detectors.latency import detection_seconds
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.run.cells import datasets
from patchbench.benchmark.run.graph import Graph
from patchbench.benchmark.run.grid import kept_results
from patchbench.benchmark.run.job import Cell, Job


@dataclass(frozen=True)
class Forecast:
    """`seconds` is for one device like this machine's, and `reason` is why it cannot run."""

    step: str
    cached: bool = False
    seconds: float = 0
    reason: str | None = None


def forecast(job: Job, cells: Sequence[Cell], out: Path) -> list[Forecast]:
    """Each step is run on a store that cannot be written, where the shared loops count the work
    that is missing and do none."""
    job, kept = job.pinned(cells), kept_results(job, cells, out)
    job.splits.check()
    probing = replace(job, store=replace(job.store, read_only=True))
    graph = Graph(probing, [cell for cell in cells if cell not in kept])
    bench, side = graph.bench, job.suite.scoring.image_size
    images = torch.full((2, 3, side, side), 0.5, device=bench.compute.device)

    def forward(detector: Detector, compute: Compute) -> float:
        return detection_seconds([detector], images, job.suite.scoring, compute, repeats=3)[0]

    @cache
    def scoring_pass(defense: Spec | None) -> float:
        with suppress(NotStoredError):  # A plugin may need an artifact of its own to be built.
            if defense:
                return forward(bench.defended(defense), bench.compute.exact)
        return forward(bench.stand_in, bench.compute.exact)

    fitting_pass = cache(lambda: forward(bench.stand_in, bench.stand_in.precision(bench.compute)))
    missing, forecasts = bench.context.missing, []
    for name, step in graph.steps.items():
        cell, counted, costs = graph.cell_of.get(name), len(missing), []
        try:
            step.run()
        except NotStoredError:
            scored = datasets(bench, cell).values() if cell else ()
            costs.append(Cost.of_scoring(sum(len(dataset.samples) for dataset in scored)))
        except (Exception, SystemExit) as error:
            forecasts.append(Forecast(name, reason=explain(error)))
            continue
        costs += list(missing.values())[counted:]
        defense = cell.defense if cell else None
        seconds = sum(c.fast * fitting_pass() + c.exact * scoring_pass(defense) for c in costs)
        forecasts.append(Forecast(name, cached=not costs, seconds=seconds))
    return forecasts + [
        Forecast(f"Run {cell.attack} against {cell.defense}", reason=reason)
        for cell, reason in graph.unsupported.items()
    ]

"""The pipeline's steps, in order, with what is done already and how long the rest should take."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from tabulate import tabulate

from attacks.inria_patch import InriaPatch
from benchmark.compute import Compute
from benchmark.data.dataset import Dataset
from benchmark.data.voc import VOC_CLASSES
from benchmark.detectors.networks import BODIES
from benchmark.detectors.yolov2 import YOLOv2
from benchmark.errors import MissingDataError
from benchmark.fitting import SNAPSHOTS
from benchmark.latency import detection_seconds
from benchmark.registry import Spec
from benchmark.selection import SELECTION_IMAGES
from benchmark.settings import Training
from benchmark.store import NotStoredError
from benchmark.workbench import Workbench
from leaderboard.paper.measurements import model_names

ATTACKS = [Spec(name) for name in ("clean", "p0", "p1", "whitebox")]
OTHER_OBJECTIVES = [Spec("whitebox", (("objective", name),)) for name in ("cls", "product")]

# The cost of one image, in forward passes over a square one. Photographs fill about 3/4 of it.
_FITTING, _TRAINING, _SCORING = 1.3, 2.9, 0.9


@dataclass(frozen=True)
class Step:
    name: str
    seconds: float
    run: Callable[[Workbench], object]


@dataclass(frozen=True)
class Plan:
    """`cells` has each defense's attacks. `skipped` says what lacks its data, and why."""

    cells: dict[Spec, list[Spec]]
    all_classes: Dataset | None
    skipped: dict[str, str]
    steps: list[Step]

    def describe(self, bench: Workbench) -> str:
        probe = Workbench(replace(bench.job, store=replace(bench.job.store, read_only=True)))
        waiting = [step for step in self.steps if not _is_ready(step, probe)]
        rows = [
            (step.name, _duration(step.seconds) if step in waiting else "ready")
            for step in self.steps
        ]
        lines = [tabulate(rows, ["Step", "Estimate"]), ""]
        lines += [f"Skipped: {name}. {reason}" for name, reason in self.skipped.items()]
        total = _duration(sum(step.seconds for step in waiting))
        lines.append(f"About {total} to go. If it stops, run the same command to resume.")
        return "\n".join(lines)


def make_plan(bench: Workbench) -> Plan:
    suite, splits, skipped = bench.suite, bench.splits, {}
    cells = {Spec.parse(name): ATTACKS for name in model_names(suite.patch_set.rounds)}
    cells[Spec("none")] = ATTACKS + OTHER_OBJECTIVES
    all_classes = None
    try:
        splits.training()
    except MissingDataError as error:
        if bench.job.retrain or suite.detector is None:
            raise
        skipped["the control"] = error.brief
        del cells[Spec("control")]
    try:
        all_classes = splits.all_classes()
    except MissingDataError as error:
        skipped["Table 2"] = error.brief
    return Plan(cells, all_classes, skipped, _steps(bench, cells, all_classes))


def _steps(
    bench: Workbench, cells: dict[Spec, list[Spec]], all_classes: Dataset | None
) -> list[Step]:
    suite, names = bench.suite, model_names(bench.suite.patch_set.rounds)
    fast, exact = (
        _forward_seconds(bench, c) for c in (bench.context.compute, bench.context.compute.exact)
    )
    fitting_step = _FITTING * fast * suite.fitting.batch
    images = len(bench.splits.i0.samples) + len(bench.splits.i1.samples)

    def training(recipe: Training) -> float:
        squares = sum(
            stage.steps * (stage.size / suite.scoring.image_size) ** 2 for stage in recipe.stages
        )
        return _TRAINING * fast * recipe.batch * squares

    steps = []
    for index, defense in enumerate(cells):
        name, recipe = names[str(defense)], suite.defense_training if index else suite.base_training
        steps.append(
            Step(f"Train {name}", training(recipe), partial(Workbench.defended, defense=defense))
        )
        if index <= suite.patch_set.rounds:
            seconds = fitting_step * suite.patch_set_steps
            steps += [
                Step(
                    f"Fit Inria-Patch run {number} against {name}",
                    seconds,
                    partial(_fit_run, index, number),
                )
                for number in range(suite.patch_set.runs)
            ]
    for defense, attacks in cells.items():
        fits = sum(attack.name == "whitebox" for attack in attacks)
        choosing = fits * SNAPSHOTS * min(SELECTION_IMAGES, len(bench.splits.i0.samples))
        scored = choosing + images * len(attacks) + (len(all_classes.samples) if all_classes else 0)
        seconds = fits * fitting_step * suite.fitting.steps + _SCORING * exact * scored
        steps.append(
            Step(
                f"Attack and score {names[str(defense)]}",
                seconds,
                partial(_score, defense, attacks, all_classes),
            )
        )
    return steps


def _fit_run(model: int, number: int, bench: Workbench) -> None:
    InriaPatch(bench.detector, bench.context).run(model, number)


def _score(
    defense: Spec, attacks: list[Spec], all_classes: Dataset | None, bench: Workbench
) -> None:
    defended = bench.defended(defense)
    for attack in attacks:
        patches = bench.attack(defended, attack).pixels
        for dataset in (bench.splits.i0, bench.splits.i1):
            bench.evaluate(defended, dataset, patches)
    if all_classes:
        bench.evaluate(defended, all_classes)


def _is_ready(step: Step, probe: Workbench) -> bool:
    try:
        step.run(probe)
    except NotStoredError:
        return False
    return True


def _forward_seconds(bench: Workbench, compute: Compute) -> float:
    """Per image, measured now, on a network of the detector's shape."""
    suite = bench.suite
    shape = (
        bench.detector
        if suite.detector
        else YOLOv2(BODIES[suite.base_training.body](), VOC_CLASSES)
    )
    images = torch.full((2, 3, *[suite.scoring.image_size] * 2), 0.5, device=compute.device)
    return detection_seconds([shape], images, suite.scoring, compute, repeats=3)[0]


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"

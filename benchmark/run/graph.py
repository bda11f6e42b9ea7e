"""A grid as a graph of stored steps, and the order in which they run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from graphlib import TopologicalSorter

from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.methods.contracts import Setup
from patchbench.benchmark.methods.steps import Step, in_order
from patchbench.benchmark.run.cells import CellRun, datasets
from patchbench.benchmark.run.job import Cell, Job, StoredCell
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.records import Failure

Ending = Failure | StoredCell | None  # How a step went. Only a cell's last has a result.
# Given the names of the steps that can run, earliest first, it says how one of them ended.
Runner = Callable[[list[str]], tuple[str, Ending]]


class Graph:
    """Making one checks every name, option and pair, and computes nothing.

    `goals` has the last step of each cell that can run, and `unsupported` the reason for the rest.
    `cell_of` has a cell for each step that scores images.
    """

    def __init__(self, job: Job, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.bench = bench = Workbench(job)
        defenses = {cell.defense: bench.defense(cell.defense) for cell in cells}
        attacks = {c.attack: bench.attacker(c.attack) for c in cells if not c.earlier}
        for dataset in (bench.splits.i0, bench.splits.i1):
            dataset.require(job.suite.threat.target)
        bench.refuse_seen(bench.stand_in)
        base = () if job.suite.detector else (Step("Train M0", lambda: bench.detector),)
        setup = Setup(bench.stand_in, lambda: bench.detector, bench.context, base)
        self.goals: dict[Cell, Step] = {}
        self.unsupported: dict[Cell, str] = {}
        self.cell_of: dict[str, Cell] = {}
        for cell in cells:
            defense, attack = defenses[cell.defense], None if cell.earlier else attacks[cell.attack]
            reasons = (m.unsupported(bench.stand_in) for m in (defense, attack) if m)
            if reason := next(filter(None, reasons), None):
                self.unsupported[cell] = reason
                continue
            name = f"Build {cell.defense}, and score it clean"
            built = Step(name, partial(self._build, cell), (*base, *defense.needs(setup)))
            source = f", from {cell.earlier.parent.name}" if cell.earlier else ""
            name = f"Run {cell.attack} against {cell.defense}{source}"
            needs = (
                *(attack.needs(replace(setup, context=bench.attacking)) if attack else ()),
                built,
            )
            self.goals[cell] = Step(name, partial(self._attack, cell), needs)
            self.cell_of |= {built.name: cell, name: cell}
        self.steps = {step.name: step for step in in_order(self.goals.values())}

    def run(self, runner: Runner | None = None) -> Iterator[tuple[str, Ending]]:
        """Each step's name and ending, as it ends. A step fails if one that it needs has."""
        needs = {name: [need.name for need in step.needs] for name, step in self.steps.items()}
        sorter, ready = TopologicalSorter(needs), set[str]()
        failed: dict[str, Failure] = {}
        sorter.prepare()
        while sorter.is_active():
            ready.update(sorter.get_ready())
            doomed = ((name, failed[n]) for name in ready for n in needs[name] if n in failed)
            waiting = [name for name in self.steps if name in ready]
            name, ending = next(doomed, None) or (runner or self._run_here)(waiting)
            if isinstance(ending, Failure):
                failed[name] = ending
            ready.remove(name)
            sorter.done(name)
            yield name, ending

    def announce(self, name: str, news: str = "") -> None:
        notice(f"[{list(self.steps).index(name) + 1}/{len(self.steps)}] {name}{news}")

    def _run_here(self, ready: list[str]) -> tuple[str, Ending]:
        self.announce(ready[0])
        return ready[0], attempt(self.steps[ready[0]])

    def _build(self, cell: Cell) -> None:
        defended = self.bench.defended(cell.defense)
        self.bench.refuse_seen(defended)
        for dataset in datasets(self.bench, cell).values():
            self.bench.evaluate(defended, dataset)

    def _attack(self, cell: Cell) -> StoredCell:
        return CellRun(self.bench, cell).stored()


def attempt(step: Step) -> Ending:
    try:
        result = step.run()
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    return result if isinstance(result, StoredCell) else None

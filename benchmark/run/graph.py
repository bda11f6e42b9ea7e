"""A grid as a graph of stored steps, and running that graph in this process."""

from collections.abc import Iterator, Sequence
from functools import partial

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.methods.contracts import Setup
from patchbench.benchmark.methods.steps import Cost, Ending, Step, in_order
from patchbench.benchmark.run.cells import CellRun, datasets
from patchbench.benchmark.run.job import Cell, Job
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.records import Failure, StoredCell


class Graph:
    """Making one checks every name, option and pair, and computes nothing.

    `goals` has the last step of each cell that can run, and `unsupported` the reason for the rest.
    """

    def __init__(self, job: Job, cells: Sequence[Cell]) -> None:
        self.cells = cells
        self.bench = bench = Workbench(job)
        defenses = {cell.defense: bench.defense(cell.defense) for cell in cells}
        attacks = {c.attack: bench.attacker(c.attack) for c in cells if not c.earlier}
        for dataset in (bench.splits.i0, bench.splits.i1):
            dataset.require(job.suite.threat.target)
        bench.refuse_seen(bench.stand_in)
        cost = Cost.of_training(job.suite, job.suite.base_training)
        base = () if job.suite.detector else (Step("Train M0", lambda: bench.detector, cost),)
        setup = Setup(bench.stand_in, lambda: bench.detector, bench.context, base)
        self.goals: dict[Cell, Step] = {}
        self.unsupported: dict[Cell, str] = {}
        self.defense_of: dict[str, Spec] = {}
        for cell in cells:
            defense, attack = defenses[cell.defense], None if cell.earlier else attacks[cell.attack]
            reasons = (m.unsupported(bench.stand_in) for m in (defense, attack) if m)
            if reason := next(filter(None, reasons), None):
                self.unsupported[cell] = reason
                continue
            pair = f"{cell.attack} against {cell.defense}"
            scoring = Cost.of_scoring(sum(len(d.samples) for d in datasets(bench, cell).values()))
            built = Step(
                f"Build {cell.defense}, and score it clean",
                partial(self._build, cell),
                defense.cost(setup) + scoring,
                (*base, *defense.needs(setup)),
            )
            own = [built]
            needs = (*(attack.needs(setup) if attack else ()), built)
            if attack and (fitting := attack.cost(setup)) != Cost():
                own.append(Step(f"Fit {pair}", partial(self._fit, cell), fitting, needs))
                needs = (own[-1],)
            source = f", from {cell.earlier.parent.name}" if cell.earlier else ""
            own.append(Step(f"Score {pair}{source}", partial(self._score, cell), scoring, needs))
            self.goals[cell] = own[-1]
            self.defense_of |= {step.name: cell.defense for step in own}
        self.steps = {step.name: step for step in in_order(self.goals.values())}

    def _build(self, cell: Cell) -> None:
        defended = self.bench.defended(cell.defense)
        self.bench.refuse_seen(defended)
        for dataset in datasets(self.bench, cell).values():
            self.bench.evaluate(defended, dataset)

    def _fit(self, cell: Cell) -> None:
        self.bench.attack(self.bench.defended(cell.defense), cell.attack)

    def _score(self, cell: Cell) -> StoredCell:
        return CellRun(self.bench, cell).stored()


def attempt(step: Step) -> Ending:
    try:
        result = step.run()
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    return result if isinstance(result, StoredCell) else None


def run_here(graph: Graph) -> Iterator[tuple[str, Ending]]:
    """Each step's name and ending, as it ends. A step fails if one that it needs has."""
    endings: dict[str, Ending] = {}
    for number, step in enumerate(graph.steps.values(), 1):
        ending: Ending = step.failed_need(endings)
        if ending is None:
            notice(f"[{number}/{len(graph.steps)}] {step.name}")
            ending = attempt(step)
        endings[step.name] = ending
        yield step.name, ending

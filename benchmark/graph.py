"""A grid as a graph of stored steps, and running that graph in this process."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmark.cells import CellRun, datasets
from benchmark.contracts import Setup
from benchmark.errors import UserError
from benchmark.job import Cell, Job
from benchmark.plugins import make_attack, make_defense
from benchmark.progress import notice
from benchmark.records import Failure
from benchmark.specs import Spec
from benchmark.steps import Cost, Step, in_order
from benchmark.workbench import Workbench

Keys = Mapping[Cell, Mapping[str, object]]


class Graph:
    """Making one checks every name, option and pair, and computes nothing.

    `goals` has the last step of each cell that can run, and `unsupported` the reason for the rest.
    """

    def __init__(self, job: Job, keys: Keys) -> None:
        self.keys = keys
        self.bench = bench = Workbench(job)
        defenses = {cell.defense: make_defense(job.defenses, cell.defense) for cell in keys}
        attacks = {c.attack: make_attack(job.attacks, c.attack) for c in keys if not c.earlier}
        for dataset in (bench.splits.i0, bench.splits.i1):
            dataset.require(job.suite.threat.target)
        cost = Cost.of_training(job.suite, job.suite.base_training)
        base = () if job.suite.detector else (Step("Train M0", lambda: bench.detector, cost),)
        setup = Setup(bench.stand_in, lambda: bench.detector, bench.context, base)
        self.goals: dict[Cell, Step] = {}
        self.unsupported: dict[Cell, str] = {}
        self.defense_of: dict[str, Spec] = {}
        for cell in keys:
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
        for dataset in datasets(self.bench, cell).values():
            self.bench.evaluate(defended, dataset)

    def _fit(self, cell: Cell) -> None:
        self.bench.attack(self.bench.defended(cell.defense), cell.attack)

    def _score(self, cell: Cell) -> None:
        def make(folder: Path) -> None:
            CellRun(self.bench, cell).write(folder)
            named = self.bench.job.named_files(cell)
            if any(self.keys[cell][part] != now for part, now in named.items()):
                raise UserError("A file that an option names changed during the run. Run it again.")

        self.bench.job.store.fetch("cells", self.keys[cell], make)


def attempt(step: Step) -> Failure | None:
    try:
        step.run()
    except (Exception, SystemExit) as error:
        return Failure.of(error)
    return None


def run_here(graph: Graph) -> Iterator[tuple[str, Failure | None]]:
    """Each step's name and outcome, as it ends. A step fails if one that it needs has."""
    outcomes: dict[str, Failure | None] = {}
    for number, step in enumerate(graph.steps.values(), 1):
        failure = step.failed_need(outcomes)
        if failure is None:
            notice(f"[{number}/{len(graph.steps)}] {step.name}")
            failure = attempt(step)
        outcomes[step.name] = failure
        yield step.name, failure

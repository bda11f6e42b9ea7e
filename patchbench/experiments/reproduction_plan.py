"""The cells that the paper's tables need, less what the data at hand cannot give."""

from dataclasses import dataclass, replace

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import MissingDataError
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.run.grid import every_pair
from patchbench.benchmark.run.job import Cell, Job
from patchbench.leaderboard.paper.measurements import model_names

_ATTACKS = [Spec(name) for name in ("clean", "p0", "p1", "whitebox")]
_OTHER_OBJECTIVES = [Spec("whitebox", (("objective", name),)) for name in ("cls", "product")]
_CONTROL = Spec("control")
_SEEDS = 3


@dataclass(frozen=True)
class Plan:
    """`skipped` says what lacks its data, and why."""

    defenses: list[Spec]
    all_classes: Dataset | None
    skipped: dict[str, str]

    @property
    def cells(self) -> list[Cell]:
        return every_pair(self.defenses, _ATTACKS) + every_pair([Spec("none")], _OTHER_OBJECTIVES)

    def runs(self, job: Job) -> list[tuple[Job, list[Cell]]]:
        """Every cell, then again for each further seed those white-box cells that a verdict rests
        on. Drawn scenes and cut budgets give no verdict."""
        decides = not job.suite.reduced and job.splits.i1.format != "drawn"
        again = [c for c in self.cells if c.attack.name == "whitebox" and c.defense != _CONTROL]
        return [(job, self.cells)] + [
            (replace(job, seeds=job.seeds._replace(fitting=job.seeds.fitting + more)), again)
            for more in range(1, _SEEDS if decides else 1)
        ]


def make_plan(job: Job) -> Plan:
    defenses = [Spec.parse(name) for name in model_names(job.suite.patch_set.rounds)]
    skipped, all_classes = {}, None
    job.splits.check()
    try:
        job.splits.training()
    except MissingDataError as error:
        if job.retrain or job.suite.detector is None:
            raise
        skipped["the control"] = error.brief
        defenses.remove(_CONTROL)
    try:
        all_classes = job.splits.all_classes()
    except MissingDataError as error:
        skipped["Table 2"] = error.brief
    return Plan(defenses, all_classes, skipped)

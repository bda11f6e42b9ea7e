"""The cells that the paper's tables need, less what the data at hand cannot give."""

from dataclasses import dataclass

from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.errors import MissingDataError
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.run.grid import every_pair
from patchbench.benchmark.run.job import Cell, Job
from patchbench.leaderboard.paper.measurements import model_names

_ATTACKS = [Spec(name) for name in ("clean", "p0", "p1", "whitebox")]
_OTHER_OBJECTIVES = [Spec("whitebox", (("objective", name),)) for name in ("cls", "product")]


@dataclass(frozen=True)
class Plan:
    """`skipped` says what lacks its data, and why."""

    defenses: list[Spec]
    all_classes: Dataset | None
    skipped: dict[str, str]

    @property
    def cells(self) -> list[Cell]:
        return every_pair(self.defenses, _ATTACKS) + every_pair([Spec("none")], _OTHER_OBJECTIVES)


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
        defenses.remove(Spec("control"))
    try:
        all_classes = job.splits.all_classes()
    except MissingDataError as error:
        skipped["Table 2"] = error.brief
    return Plan(defenses, all_classes, skipped)

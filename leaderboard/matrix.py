"""How well a patch that is fitted on one detector hides people from another."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.errors import UserError
from benchmark.job import Cell, Job
from benchmark.records import Record
from benchmark.specs import Spec
from benchmark.store import write_atomically
from benchmark.suite import Overrides
from leaderboard.markdown import render_markdown
from leaderboard.running import run_cells
from leaderboard.tables import Section, Table, describe_protocol, number, short_name

_NONE, _NOISE = Spec("none"), Spec("noise")


def transfer_matrix(job: Job, detectors: Sequence[str], attack: Spec, out: Path) -> str:
    """Write the table, and return it."""
    jobs = [
        replace(job, suite=job.suite.overridden(Overrides(detector=d)))
        for d in dict.fromkeys(detectors)
    ]
    if len({short_name(str(each.suite.detector)) for each in jobs}) < max(2, len(jobs)):
        raise UserError("Name at least two detectors, with networks of different names.")

    def run(each: Job, cells: list[Cell]) -> list[Record]:
        report = run_cells(each, cells, out)
        report.raise_problems()
        return [record for record in report.records if record.split == "I1"]

    controls, fitted = zip(
        *(run(each, [Cell(_NONE, _NOISE), Cell(_NONE, attack)]) for each in jobs), strict=True
    )
    records = [*controls, *fitted]
    for each, own in zip(jobs, fitted, strict=True):
        others = (record for record in fitted if record is not own)
        records += run(each, [Cell(_NONE, Spec(f"from {_detector(r)}"), r.file) for r in others])
    write_atomically(out / "matrix.md", (text := render_matrix(records)).encode())
    return text


def render_matrix(records: Sequence[Record]) -> str:
    unseen = sorted((record for record in records if record.split == "I1"), key=_detector)
    aps = {(record.patch_fingerprint, _detector(record)): record.ap for record in unseen}
    clean = {_detector(record): record.clean_ap for record in unseen}
    noise = [record for record in unseen if record.attack == _NOISE.name]
    fitted = [record for record in unseen if not record.rescored and record not in noise]
    patches = {"noise": noise[0]} | {f"fitted on {_detector(record)}": record for record in fitted}
    rows = [["none", *map(number, clean.values())]] + [
        [name, *(number(aps.get((record.patch_fingerprint, detector))) for detector in clean)]
        for name, record in patches.items()
    ]
    described = describe_protocol(fitted[0].protocol, detector="as in the headings, undefended,")
    parts = f"{described} Attack: {fitted[0].attack}.", Table(["Patch", *clean], rows)
    return render_markdown([Section("Transfer between detectors", parts)])


def _detector(record: Record) -> str:
    return short_name(record.protocol.detector)

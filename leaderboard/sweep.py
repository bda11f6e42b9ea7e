"""AP against the size of the patch. Each size is a protocol of its own, and is fitted afresh."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark.job import Cell, Job
from benchmark.records import Record
from benchmark.store import write_atomically
from leaderboard.markdown import render_markdown
from leaderboard.running import run_cells
from leaderboard.tables import Section, Table, describe_protocol, number


def sweep(
    job: Job, cells: Sequence[Cell], scales: Sequence[float], out: Path
) -> tuple[str, list[str]]:
    """Write the table and the plot. Returns the table, and why any cell failed."""
    from leaderboard.plots import draw_sweep

    reports = [
        run_cells(replace(job, suite=job.suite.changed({"threat": {"scale": scale}})), cells, out)
        for scale in sorted(set(scales))
    ]
    text = ""
    if records := [record for report in reports for record in report.records]:
        text = render_sweep(records)
        write_atomically(out / "sweep.md", text.encode())
        draw_sweep(_series(records)).savefig(out / "sweep.png", dpi=130)
    return text, list(dict.fromkeys(problem for report in reports for problem in report.problems))


def render_sweep(records: Sequence[Record]) -> str:
    series = _series(records)
    scales = sorted({scale for by_scale in series.values() for scale in by_scale})
    rows = [
        [
            name,
            number(next(iter(by_scale.values())).clean_ap),
            *(number(by_scale[scale].ap if scale in by_scale else None) for scale in scales),
        ]
        for name, by_scale in series.items()
    ]
    described = describe_protocol(records[0].protocol, scale="as in the headings")
    table = Table(["Defense, attack", "clean", *(f"{scale:g}" for scale in scales)], rows)
    return render_markdown([Section("AP against patch size", [described, table])])


def _series(records: Iterable[Record]) -> dict[str, dict[float, Record]]:
    series: dict[str, dict[float, Record]] = defaultdict(dict)
    for record in sorted(records, key=lambda r: (r.defense, r.attack, _scale(r))):
        if record.split == "I1":
            once = " (one patch per image)" * (record.siting == "image")
            series[f"{record.defense}, {record.attack}{once}"][_scale(record)] = record
    return series


def _scale(record: Record) -> float:
    return float(record.protocol.settings["threat"]["scale"])

"""What the commands print for a person to read."""

from collections import Counter
from collections.abc import Sequence

from tabulate import tabulate

from benchmark.data.dataset import Dataset
from benchmark.grid import CellResult
from benchmark.records import SPLITS, Outcome, Record
from benchmark.score_report import ScoreReport
from benchmark.suite import Suite

DRAWN_NOTE = (
    "These scenes are drawn by code, so the figures say nothing about real people. "
    "For photographs: `patchbench data fetch pennfudan`, then "
    "`patchbench run --suite pennfudan --defense none,adyolo --attack whitebox`."
)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def summarise_run(suite: Suite, results: Sequence[CellResult]) -> str:
    """Clean against robust, for the images that patches were fitted on and for unseen ones."""
    headers = [
        "Defense",
        "Attack",
        "Split",
        "Clean AP",
        "Robust AP",
        "Recall",
        "False pos.",
        "Patch AP",
        "",
    ]
    rows = [
        [o.defense, o.attack, o.split, *_figures(o), "cached" if result.cached else ""]
        for result in results
        for o in result.outcomes
    ]
    align = ["left"] * 3 + ["right"] * 5 + ["left"]
    lines = [tabulate(rows, headers, colalign=align, disable_numparse=True), ""]
    records = [o for result in results for o in result.outcomes if isinstance(o, Record)]
    if records:
        seen, unseen = (records[0].protocol.data[split] for split in SPLITS)
        lines += [
            f"I0: {seen.images} images of {seen.name}, which patches are fitted on. "
            f"I1: {unseen.images} unseen images of {unseen.name}.",
            f"AP and recall are in percent. Recall and false positives are under attack, "
            f"at a score of {suite.scoring.threshold:g}.",
            "Records and pictures:",
            *(f"  {result.folder}" for result in results if result.folder),
        ]
        if unseen.drawn:
            lines += ["", DRAWN_NOTE]
    return "\n".join(lines)


def _figures(outcome: Outcome) -> list[str]:
    if not isinstance(outcome, Record):
        return ["", outcome.status, "", "", ""]
    rates = map(percent, (outcome.clean_ap, outcome.ap, outcome.recall))
    return [*rates, str(outcome.false_positives), percent(outcome.patch_ap)]


def summarise_scores(report: ScoreReport) -> str:
    rows = [
        [name, percent(score.ap), percent(score.recall), score.false_positives, score.objects]
        for name, score in report.classes.items()
    ]
    headers = ["Class", "AP", "Recall", "False pos.", "Objects"]
    table = tabulate(rows, headers, colalign=["left"] + ["right"] * 4, disable_numparse=True)
    return (
        f"{table}\n\n{report.label} AP: {percent(report.ap)}. Mean AP: {percent(report.mean_ap)}. "
        f"In percent, by the {report.ap_rule} rule, on {report.images} images.\n"
        f"Recall and false positives are at a score of {report.threshold:g}."
    )


def summarise_dataset(dataset: Dataset) -> str:
    counts = Counter((row.label, row.ignore) for s in dataset.samples for row in s.truth.rows())
    rows = [
        [name, counts[name, False], counts[name, True]] for name in sorted({n for n, _ in counts})
    ]
    table = tabulate(rows, ["Class", "Objects", "Ignored"], disable_numparse=True)
    return "\n".join(
        [f"{dataset.format}: {len(dataset.samples)} images", "", table, *dataset.problems]
    )

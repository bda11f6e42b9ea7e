"""What the commands print for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tabulate import tabulate

from patchbench.benchmark.config.settings import POSITIONS
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.housekeeping import Artifact
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.scoring.records import SPLITS, Outcome, Record
from patchbench.benchmark.scoring.score_report import ScoreReport
from patchbench.experiments.running import Report, seed_name
from patchbench.leaderboard.boards import build_boards, is_decoy
from patchbench.leaderboard.comparison import ap, published
from patchbench.leaderboard.tables import (
    DRAWN_NOTE,
    Table,
    explain_flags,
    patch_table,
    percent,
    span,
)

if TYPE_CHECKING:
    from patchbench.benchmark.run.forecast import Forecast

_LEADERS = 2


def summarise_run(report: Report) -> str:
    """Clean against robust, for the images that patches were fitted on and for unseen ones."""
    headers = ["Defense", "Attack", "Split", "Clean AP", "Robust AP", "Lowest known", "Hidden"]
    headers += ["Recall", "False pos.", "Patch AP", "Notes"]
    seeds = len({(record.built_with, record.seed) for record in report.records}) > 1
    rows = [
        [
            o.defense,
            _heading(o) + _seed(o) * seeds,
            o.split,
            *_figures(o, report),
            _notes(o, result.cached),
        ]
        for result in report.results
        for o in result.outcomes
    ]
    align = ["left"] * 3 + ["right"] * 7 + ["left"]
    lines = [tabulate(rows, headers, colalign=align, disable_numparse=True), ""]
    for attack in dict.fromkeys(r.attack for r in report.records if r.ap_by_patch):
        met = [r for r in report.records if r.attack == attack and r.ap_by_patch]
        table = patch_table({record.defense + _seed(record) * seeds: record for record in met})
        lines += [f"AP on I1 under each patch of {_heading(met[0])}:", table.text(), ""]
    if records := report.records:
        protocol = records[0].protocol
        seen, unseen = (protocol.data[split] for split in SPLITS)
        scored = records[0].images
        share = f"{scored} of the " if scored and scored < seen.images else ""
        lines += [
            f"I0: {share}{seen.images} images of {seen.name}, which patches are fitted on. "
            f"I1: {unseen.images} unseen images of {unseen.name}"
            f"{', model-labelled' * unseen.model_labelled}.",
            f"AP, hidden and recall are in percent. {_thresholds(protocol.settings['scoring'])}",
            *explain_flags(flag for record in records for flag in record.flags),
            "Records and pictures:",
            *(f"  {result.folder}" for result in report.results if result.folder),
        ]
        if records[0].reduced:
            lines += ["", _first_look(report)]
        if seeds:
            lines += ["", "`patchbench leaderboard --seeds` gives their means and deviations."]
        if unseen.drawn:
            lines += ["", DRAWN_NOTE]
    return "\n".join(lines)


def _heading(outcome: Outcome) -> str:
    return Spec.parse(outcome.attack).heading


def _seed(outcome: Outcome) -> str:
    if not isinstance(outcome, Record):
        return ""
    return f" (seed {seed_name(outcome.built_with, outcome.seed)})"


def _first_look(report: Report) -> str:
    """It names `none` and the published leaders, unless they have run on this budget."""
    text = (
        "This is a cut budget, so it is not ranked, and published figures do not compare with it."
    )
    boards = build_boards(published("inria-*"))
    leaders = [row.label for board in boards[:1] for row in board.rows[:_LEADERS]]
    board_id = report.records[0].protocol.id
    run = {r.defense for rs in report.known.values() for r in rs if r.protocol.id == board_id}
    if wanted := [name for name in dict.fromkeys(["none", *leaders]) if name not in run]:
        text += f" For rows that do, add --defense {','.join(wanted)} to this command."
    return text


def _thresholds(scoring: dict[str, Any]) -> str:
    if fppi := scoring.get("fppi"):
        where = f"the score that gives {fppi:g} false positives an image on clean images"
    else:
        where = f"a score of {scoring['threshold']:g}"
    return f"Hidden, recall and false positives are under attack, at {where}."


def _figures(outcome: Outcome, report: Report) -> list[str]:
    if not isinstance(outcome, Record):
        return ["", outcome.status, *[""] * 5]
    best = report.lowest_known(outcome)
    lower = f"{percent(best.ap)} ({_heading(best)})" if best and ap(best) < ap(outcome) else ""
    found, false = outcome.recall, outcome.false_positives
    if outcome.false_positives_at_fppi is not None:
        found, false = outcome.recall_at_fppi, outcome.false_positives_at_fppi
    before, after, hidden, recall = map(
        percent, (outcome.clean_ap, outcome.ap, outcome.hidden, found)
    )
    return [
        before,
        after,
        lower,
        hidden,
        recall,
        str(false),
        percent(outcome.patch_ap),
    ]


def _notes(outcome: Outcome, cached: bool) -> str:
    notes = list(outcome.flags)
    if isinstance(outcome, Record):
        notes += [POSITIONS[outcome.siting], "surrogate gradient" * outcome.surrogate_gradient]
        if outcome.ap_draws:
            notes.append(f"draws from {span((min(outcome.ap_draws), max(outcome.ap_draws)))}")
        if is_decoy(outcome):
            notes.append(f"mistaken in {percent(outcome.decoy_rate)}% of images")
        elif outcome.appear_rate is not None:
            notes.append(f"{percent(outcome.appear_rate)}% make a false person")
    return ", ".join(filter(None, [*notes, "cached" * cached]))


def summarise_forecast(forecasts: Sequence["Forecast"]) -> str:
    def estimate(step: "Forecast") -> str:
        if step.reason:
            return f"cannot run: {step.reason}"
        return "cached" if step.cached else _duration(step.seconds)

    table = Table(["Step", "Estimate"], [[f.step, estimate(f)] for f in forecasts], 2)
    total = _duration(sum(forecast.seconds for forecast in forecasts))
    return (
        f"{table.text()}\n\n"
        f"About {total} to go on one device. If it stops, run the same command to resume."
    )


def summarise_store(artifacts: Sequence[Artifact]) -> str:
    kinds = defaultdict(list)
    for artifact in artifacts:
        kinds[artifact.kind].append(artifact)
    rows = [
        [
            kind,
            str(sum(artifact.finished for artifact in group)),
            str(sum(not artifact.finished for artifact in group)),
            f"{sum(artifact.size for artifact in group) / 1e6:,.1f}",
            f"{max((artifact.idle_days for artifact in group), default=0):.0f}",
        ]
        for kind, group in [*kinds.items(), ("all", artifacts)]
    ]
    return Table(["Kind", "Finished", "Unfinished", "MB", "Longest unused (days)"], rows).text()


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.{int(seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def summarise_scores(report: ScoreReport) -> str:
    rows = [
        [
            name,
            percent(score.ap),
            percent(score.recall),
            str(score.false_positives),
            str(score.objects),
        ]
        for name, score in report.classes.items()
    ]
    headers = ["Class", "AP", "Recall", "False pos.", "Objects"]
    table = Table(headers, rows).text()
    return (
        f"{table}\n\n{report.label} AP: {percent(report.ap)}. Mean AP: {percent(report.mean_ap)}. "
        f"In percent, by the {report.ap_rule} rule, on {report.images} images.\n"
        f"Recall and false positives are at a score of {report.threshold:g}."
    )


def summarise_dataset(dataset: Dataset) -> str:
    counts = Counter((row.label, row.ignore) for s in dataset.samples for row in s.truth.rows())
    names = sorted({name for name, _ in counts})
    rows = [[name, str(counts[name, False]), str(counts[name, True])] for name in names]
    empty = sum(not len(sample.truth.boxes) for sample in dataset.samples)
    return "\n".join(
        [
            f"{dataset.format}: {len(dataset.samples)} images, {empty} of them with no objects",
            "",
            Table(["Class", "Objects", "Ignored"], rows).text(),
            "",
            f"Problems: {len(dataset.problems) or 'none'}",
            *(f"  {problem}" for problem in dataset.problems),
        ]
    )

"""What a board says, as plain text in tables. Each format then only has to write it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from tabulate import tabulate

from patchbench.attacks import SPREAD_OVER_SEEDS
from patchbench.benchmark.config.settings import POSITIONS, THREATS, Position
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.scoring.records import Protocol, Record
from patchbench.leaderboard.boards import Board, Row
from patchbench.leaderboard.comparison import FLAGS, interval

DRAWN_NOTE = (
    "These scenes are drawn by code, so the figures say nothing about real people. "
    "For photographs: `patchbench data fetch pennfudan`, then "
    "`patchbench run --suite pennfudan --defense none,adyolo --attack whitebox`."
)
AT_MOST = "≤ "  # Before the figure of a row that is not ranked.
_RULES = {"voc": "VOC all-point", "voc07": "VOC07 11-point", "coco": "COCO 101-point"}
_LEGEND = (
    "Lowest AP is the lowest under any patch on every target, with a 95% bootstrap interval over "
    "images. Ranks marked = cannot be told apart by a paired test. Hidden is the largest share (%) "
    "of the targets found clean that an attack hid. Decoy is the share of images in which a lone "
    "patch was taken for one."
)
_RUNS_LEGEND = (
    " Runs counts the seeds of the adaptive attack that a row has met. Two rows also tie unless "
    f"their gap is as wide as that attack's spread over seeds: {SPREAD_OVER_SEEDS} AP, or their "
    "own if that is wider. Slowdown is its latency over the undefended detector's, on one machine."
)
_UNRANKED_LEGEND = (
    f" {AT_MOST}marks a row that is not ranked: a fair test could leave it far lower."
)
_OTHERS = {
    "Other attacks. They can lower a row, and no row needs them.": ["person"],
    "AP under other threat models, which never count.": ["image", "torso", "per-image"],
    "The share (%) of patches that make a false person. It never counts.": ["background"],
}
_RECALLS = "Clean", "Attacked", "Far", "Middle", "Near", "Under every attack"


@dataclass(frozen=True)
class Table:
    """The first `text_columns` are names, and the rest are figures."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def text(self, style: str = "simple", escape: Callable[[str], str] = str) -> str:
        """In one of tabulate's styles."""
        headers, *rows = ([*map(escape, row)] for row in (self.headers, *self.rows))
        align = ["left"] * self.text_columns + ["right"] * (len(headers) - self.text_columns)
        return tabulate(
            rows, headers, style, colalign=align if rows else None, disable_numparse=True
        )


@dataclass(frozen=True)
class Section:
    """`parts` are paragraphs and tables, in order."""

    title: str
    parts: Sequence[str | Table]


def board_section(board: Board) -> Section:
    second = board.protocol.number == 2
    headers = [
        "Rank",
        "Defense",
        "Lowest AP",
        "95% interval",
        "clean",
        *board.required,
        *["Runs"] * second,
        "Hidden",
        "Decoy",
        "Latency (ms)",
        *["Slowdown"] * second,
    ]
    main = Table(headers, [_main_row(row, board) for row in board.rows], text_columns=2)
    parts: list[str | Table] = [
        describe_protocol(board.protocol, fitted_here=board.fitted_here),
        main,
        _LEGEND
        + _RUNS_LEGEND * second
        + _UNRANKED_LEGEND * any(row.unranked for row in board.rows),
    ]
    if variants := [row.name for row in board.rows if row.is_our_variant]:
        parts.append(
            f"Our variants, which depart from their authors' method: {', '.join(variants)}."
        )
    if fppi := board.protocol.settings["scoring"].get("fppi"):
        rows = [[row.name, *map(number, row.recalls.values())] for row in board.rows]
        parts += [
            f"Recall (%), at the threshold that gives each defense {fppi:g} false positives an "
            "image on clean images. Hidden and Decoy use it too. Attacked, and each size, is the "
            "lowest under any attack. The last column is the share that no attack loses.",
            Table(["Defense", *_RECALLS], rows),
        ]
    parts += [*_other_attacks(board), *_each_patch(board)]
    if notes := [[row.name, note] for row in board.rows if (note := notes_on(row, board))]:
        parts.append(Table(["Defense", "Notes and flags"], notes, text_columns=2))
        parts += explain_flags(flag for row in board.rows for flag in row.flags)
    if board.protocol.data["I1"].drawn:
        parts.append(DRAWN_NOTE.replace("`", ""))
    return Section(board_title(board), parts)


def labelled(name: str, position: Position) -> str:
    return f"{name} ({POSITIONS[position]})" if POSITIONS[position] else name


def _other_attacks(board: Board) -> Iterator[str | Table]:
    for text, positions in _OTHERS.items():
        if others := {name: at for name, at in board.other_attacks.items() if at in positions}:
            names = [labelled(board.headings[name], at) for name, at in others.items()]
            figure = _appear_rate if "background" in positions else _ap
            met = [row for row in board.rows if others.keys() & row.attacks.keys()]
            rows = [[row.name, *(figure(row.attacks.get(name)) for name in others)] for row in met]
            yield from (text, Table(["Defense", *names], rows))


def _appear_rate(record: Record | None) -> str:
    return number(record.appear_rate if record else None)


def _each_patch(board: Board) -> Iterator[str | Table]:
    for attack, position in board.other_attacks.items():
        met = {row.name: row.attacks[attack] for row in board.rows if attack in row.attacks}
        if any(record.ap_by_patch for record in met.values()):
            yield f"AP under each patch of {labelled(board.headings[attack], position)}."
            yield patch_table(met)


def patch_table(records: Mapping[str, Record]) -> Table:
    """A column for each record, under its heading, and a row for each patch that it names."""
    names = sorted({name for record in records.values() for name in record.ap_by_patch})
    rows = [[name, *(number(r.ap_by_patch.get(name)) for r in records.values())] for name in names]
    worst = ["The worst", *(number(record.ap) for record in records.values())]
    return Table(["Patch", *records], [*rows, worst])


def board_title(board: Board) -> str:
    return f"{board.protocol.suite} ({board.protocol.id[:8]})"


def explain_flags(flags: Iterable[str]) -> list[str]:
    return [f"{flag}: {FLAGS[flag]}" for flag in sorted(FLAGS.keys() & flags)]


def describe_protocol(
    protocol: Protocol, detector: str = "", scale: str = "", fitted_here: bool = True
) -> str:
    """`detector` and `scale` replace the protocol's own, for a table that varies them."""
    threat, scoring, fitting = (
        protocol.settings[part] for part in ("threat", "scoring", "fitting")
    )
    seen, unseen = protocol.data["I0"], protocol.data["I1"]
    effects = [effect for effect in THREATS["physical"] if threat.get(effect)]
    physical = f" (physical: {', '.join(effects)})" if effects else ""
    labels = (
        " It is model-labelled: the truth is the detector's own clean output."
        * unseen.model_labelled
    )
    fitted = f"fitted for {fitting['steps']} steps on {seen.images} images of {seen.name}"
    return (
        f"{'Protocol 2. ' * (protocol.number == 2)}"
        f"AP (%) for {threat['target']} at IoU {scoring['match_iou']}, by the "
        f"{_RULES[scoring['ap_rule']]} rule, on {unseen.images} images of {unseen.name} "
        f"(copy {unseen.fingerprint[:8]}).{labels} "
        f"Detector: {detector or short_name(protocol.detector)} at {scoring['image_size']} px. "
        f"Patches: scale {scale or threat['scale']}{physical}{_place(threat)}, "
        f"{fitted if fitted_here else 'fitted elsewhere, and only scored here'}."
    )


def _place(threat: Mapping[str, Any]) -> str:
    if threat.get("anywhere"):
        return ", anywhere on the person"
    return f", {threat['sideways']:g} of the width to the right" if threat.get("sideways") else ""


def short_name(detector: str) -> str:
    """A detector by its network, without the folders that its files lie in."""
    spec = Spec.parse(detector.removesuffix(", trained by the suite"))
    options = dict(spec.options)
    named = options.get("name") or options.get("weights")
    name = PurePath(spec.name).name + (f" {PurePath(named).name}" if named else "")
    return name + ", trained by the suite" * detector.endswith(", trained by the suite")


def number(value: float | None, missing: str = "-") -> str:
    return missing if value is None else f"{value:.1f}"


def percent(value: float | None) -> str:
    """For a figure that was measured, and may be undefined."""
    return number(value, "n/a")


def span(bounds: tuple[float, float]) -> str:
    return f"{bounds[0]:.1f} to {bounds[1]:.1f}"


def rank_text(row: Row) -> str:
    return f"{row.rank}{'=' * row.tied}" if row.rank else "-"


def lowest_text(row: Row) -> str:
    return AT_MOST * (not row.rank) + number(row.lowest_ap)


def _main_row(row: Row, board: Board) -> list[str]:
    figures = [lowest_text(row), span(interval(row.resampled)), number(row.clean.clean_ap)]
    required = (_ap(row.attacks.get(name)) for name in board.required)
    return [
        rank_text(row),
        row.name,
        *figures,
        *required,
        *[str(len(row.runs))] * (board.protocol.number == 2),
        *map(number, (row.hidden, row.decoy_rate, row.latency_ms)),
        *[number(row.slowdown)] * (board.protocol.number == 2),
    ]


def _ap(record: Record | None) -> str:
    if record and record.ap_draws:
        return f"{number(record.ap)} ({span((min(record.ap_draws), max(record.ap_draws)))})"
    return number(record.ap if record else None)


def notes_on(row: Row, board: Board) -> str:
    notes = [f"Not ranked: {row.unranked}"] if row.unranked else []
    if row.level_with:
        notes.append(f"also tied with {', '.join(row.level_with)}")
    if len(row.runs) > 1:
        notes.append(f"adaptive's seeds left {span((row.runs[0], row.runs[-1]))}")
    if any(record.rescored for record in row.attacks.values() if record.attack in board.required):
        notes.append("published patches, scored again")
    for flag, attacks in row.flags.items():
        notes.append(f"{flag} ({', '.join(board.headings[attack] for attack in attacks)})")
    return "; ".join(notes)

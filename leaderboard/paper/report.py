"""The report: our figures beside the paper's, as a pure function of records and measurements."""

from collections.abc import Sequence

from patchbench.benchmark.scoring.records import Protocol, Record
from patchbench.leaderboard.markdown import escape, table
from patchbench.leaderboard.paper.claims import OBJECTIVES, TABLE_3, Findings, judge
from patchbench.leaderboard.paper.differences import differences
from patchbench.leaderboard.paper.measurements import Measurements
from patchbench.leaderboard.tables import DRAWN_NOTE, describe_protocol, percent, span

_VERDICTS = {True: "held", False: "did not hold", None: "not testable here"}
_PAPER_CLEAN = {"M0": "88.03*", "Ad-YOLO": "86.58*"}
_PAPER_WHITEBOX = {"M0": "33.93", "M1": "58.62*", "M2": "56.38*", "M3": "61.65", "Ad-YOLO": "80.31"}
_PAPER_MAP = {"M0": "73.05", "Ad-YOLO": "72.35"}


def render_report(records: Sequence[Record], measurements: Measurements) -> str:
    found, protocol = Findings(records, measurements), records[0].protocol
    parts = [
        f"# The Ad-YOLO paper, reproduced on the {escape(protocol.suite)} suite",
        'Ji, Feng, Xie, Xiang and Liu, "Adversarial YOLO: Defense Human Detection Patch Attacks '
        'via Detecting Adversarial Patches", 2021 (arXiv 2103.08860). A figure of theirs marked '
        "with an asterisk comes from secondary notes on the paper.",
        f"{escape(describe_protocol(protocol))} {_seeds(len(found.each_seed()))} "
        "The control is M0 with Ad-YOLO's extra training and no patches.",
        *(f"Skipped: {name}. {reason}" for name, reason in measurements.skipped.items()),
        "## Claims",
        *_caveats(protocol),
        table(["Claim", "Paper", "Here", "Verdict"], verdicts(found), text_columns=4),
        *_table_2(found),
        *_table_3(found),
        *_table_4(found),
        *_cost(found),
        *_figures(measurements),
        "## How our set-up differs",
        table(["", "Paper", "Here"], differences(protocol, measurements), text_columns=3),
    ]
    return "\n\n".join(parts) + "\n"


def verdicts(found: Findings) -> list[tuple[str, str, str, str]]:
    decides = not _caveats(found.records[0].protocol)
    rows = []
    for claim, *by_seed in zip(*map(judge, (found, *found.each_seed())), strict=True):
        verdict = _VERDICTS[claim.held if decides else None]
        if decides and any(each.held != claim.held for each in by_seed):
            verdict += ", but not on every seed"
        rows.append((claim.claim, claim.paper, claim.ours, verdict))
    return rows


def _seeds(count: int) -> str:
    if count == 1:
        return "Each figure is from one seed."
    return (
        f"A white-box figure that a claim rests on is the mean of {count} seeds of the attack, "
        "with their range in Table 4. Each other figure is from one seed."
    )


def _over_seeds(found: Findings, defense: str, attack: str) -> str:
    aps = found.aps(defense, attack)
    return percent(found.ap(defense, attack)) + f" ({span((min(aps), max(aps)))})" * (len(aps) > 1)


def _caveats(protocol: Protocol) -> list[str]:
    cut = ["This run had a cut budget, so it decides no claim."] * bool(
        protocol.settings["reduced"]
    )
    return cut + [DRAWN_NOTE] * protocol.data["I1"].drawn


def _table_2(found: Findings) -> list[str]:
    measured = found.measurements
    if not measured.class_ap:
        return []
    rows = [
        ["mAP, paper", *(_PAPER_MAP.get(name, "") for name in found.names.values())],
        ["mAP", *(percent(found.mean_ap(defense)) for defense in found.names)],
        *(
            [name, *(percent(measured.class_ap[d][name]) for d in found.names)]
            for name in measured.class_ap["none"]
        ),
    ]
    return [
        "## Table 2: every class",
        escape(
            f"AP by the VOC07 11-point rule, on {measured.all_classes_images} images "
            f"of {measured.all_classes_name}."
        ),
        table(["Class", *found.names.values()], rows),
    ]


def _table_3(found: Findings) -> list[str]:
    rows = [
        [name, *(percent(found.ap(d, attack, split)) for split, attack in TABLE_3)]
        for d, name in found.names.items()
    ]
    rows.append(["Ad-YOLO, paper", *TABLE_3.values()])
    rows.append(
        [
            "Ad-YOLO, AP of the patches",
            *(percent(found.record("adyolo", a, s).patch_ap) for s, a in TABLE_3),
        ]
    )
    rows.append(["Ad-YOLO, AP of the patches, paper", "", "", "", "83.91"])
    return [
        "## Table 3: seen and unseen images and patches",
        "I0 and P0 are seen in training; I1 and P1 are not. "
        "Each image wears one patch of the set, drawn at random.",
        table(["Model", *(f"{split}-{attack.upper()}" for split, attack in TABLE_3)], rows),
    ]


def _table_4(found: Findings) -> list[str]:
    rows = [
        [
            name,
            percent(found.ap(defense, "clean")),
            _PAPER_CLEAN.get(name, ""),
            percent(found.ap(defense, "p0")),
            _over_seeds(found, defense, "whitebox"),
            _PAPER_WHITEBOX.get(name, ""),
        ]
        for defense, name in found.names.items()
    ]
    objectives = [[name, _over_seeds(found, "none", attack)] for name, attack in OBJECTIVES.items()]
    return [
        "## Table 4: clean, fixed and white-box",
        "White-box is the paper's P_obj attack, fitted again on each model. It is an upper bound "
        "on robustness: a stronger attack can only lower it. Patches lie only on labelled people, "
        "so a model that has trained on them can take a patch as a sign of a person, and score "
        "higher attacked than clean.",
        table(["Model", "Clean", "Paper", "P0", "White-box", "Paper"], rows),
        "## The three objectives",
        table(["J_obj", "M0, white-box"], objectives),
    ]


def _cost(found: Findings) -> list[str]:
    rows = []
    for defense, name in found.names.items():
        if defense == "control":  # It is not shipped, so it may have trained on another machine.
            continue
        cost = found.measurements.costs[defense]
        seconds = (
            cost.training_seconds,
            cost.prior_training_seconds,
            cost.fitting_seconds,
            cost.total_seconds,
        )
        rows.append(
            [
                name,
                *(f"{part / 60:.1f}" for part in seconds),
                str(cost.serial_steps),
                f"{cost.latency_ms:.1f}",
            ]
        )
    return [
        "## Cost",
        "Minutes to get each model from M0, as measured when its parts were built. A serial step "
        "must wait for the one before; one model's patch runs count as one. Latency is the median "
        "for one image in float32, with NMS, on the machine that made this report.",
        table(
            [
                "Model",
                "Own training",
                "Earlier models",
                "Patches",
                "Total",
                "Serial steps",
                "Latency (ms)",
            ],
            rows,
        ),
    ]


def _figures(measurements: Measurements) -> list[str]:
    parts = [
        "## Figures",
        "![Precision against recall](curves.png)",
        "Inria-Patch. Each row is a run, from its first snapshot to its last. "
        "The last row of each panel is P1.",
        "![The patches](gallery.png)",
    ]
    return parts + ["![People and patches detected together](sheet.png)"] * measurements.photos

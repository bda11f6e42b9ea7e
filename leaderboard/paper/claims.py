"""The paper's claims, each with the rule that decides it. The figures in the rules are its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import mean
from typing import NamedTuple

from patchbench.benchmark.scoring.records import Record, SplitName
from patchbench.leaderboard.paper.measurements import Measurements, model_names

TABLE_3: dict[tuple[SplitName, str], str] = {
    ("I0", "p0"): "79.70*", ("I1", "p0"): "78.70", ("I0", "p1"): "78.63", ("I1", "p1"): "77.82",
}  # fmt: skip
OBJECTIVES = {
    "P_obj": "whitebox",
    "P_cls": "whitebox:objective=cls",
    "P_obj x P_cls": "whitebox:objective=product",
}
_NEGLIGIBLE_SLOWDOWN = 1.05


@dataclass(frozen=True)
class Findings:
    records: Sequence[Record]
    measurements: Measurements

    @property
    def names(self) -> dict[str, str]:
        every = model_names(self.records[0].protocol.settings["patch_set"]["rounds"])
        return {
            defense: name for defense, name in every.items() if defense in self.measurements.costs
        }

    def record(self, defense: str, attack: str, split: SplitName = "I1") -> Record:
        return self._runs(defense, attack, split)[0]

    def ap(self, defense: str, attack: str, split: SplitName = "I1") -> float:
        """The mean over the attack's seeds."""
        return mean(self.aps(defense, attack, split))

    def aps(self, defense: str, attack: str, split: SplitName = "I1") -> list[float]:
        return [record.ap or 0.0 for record in self._runs(defense, attack, split)]

    def each_seed(self) -> list["Findings"]:
        """As if each were the only one. A cell that lacks it keeps the run that it has."""
        cells = dict.fromkeys((r.defense, r.attack, r.split) for r in self.records)
        runs = [self._runs(*cell) for cell in cells]
        return [
            replace(self, records=[each[min(index, len(each) - 1)] for each in runs])
            for index in range(max(map(len, runs)))
        ]

    def _runs(self, defense: str, attack: str, split: SplitName) -> list[Record]:
        cell = defense, attack, split
        runs = (r for r in self.records if (r.defense, r.attack, r.split) == cell)
        return sorted(runs, key=lambda record: record.seed)

    def mean_ap(self, defense: str) -> float:
        return mean(
            [ap for ap in self.measurements.class_ap[defense].values() if ap is not None] or [0.0]
        )


class Claim(NamedTuple):
    """`held` is None where this run cannot tell."""

    claim: str
    paper: str
    ours: str
    held: bool | None


def judge(found: Findings) -> list[Claim]:
    return [*_attack_claims(found), *_adyolo_claims(found), *_comparisons(found)]


def _attack_claims(found: Findings) -> list[Claim]:
    clean, attacked = found.ap("none", "clean"), found.ap("none", "whitebox")
    by_objective = {name: found.ap("none", attack) for name, attack in OBJECTIVES.items()}
    return [
        Claim(
            "M0 finds people with at least the paper's AP", "88.13", f"{clean:.1f}", clean >= 88.13
        ),
        Claim(
            "A white-box patch takes more than half of M0's AP",
            "88.03* to 33.93",
            f"{clean:.1f} to {attacked:.1f}",
            attacked < clean / 2,
        ),
        Claim(
            "P_obj is the strongest of the three objectives",
            "stated",
            _listed(by_objective),
            attacked == min(by_objective.values()),
        ),
    ]


def _adyolo_claims(found: Findings) -> list[Claim]:
    clean = {
        name: found.ap(d, "clean")
        for d, name in found.names.items()
        if d in {"none", "adyolo", "control"}
    }
    means = {
        name: found.mean_ap(d)
        for d, name in found.names.items()
        if name in clean and found.measurements.class_ap
    }
    cases = [found.ap("adyolo", attack, split) for split, attack in TABLE_3]
    patch_ap = found.record("adyolo", "p1").patch_ap or 0.0
    attacked = found.ap("adyolo", "whitebox")
    latency = {found.names[d]: found.measurements.costs[d].latency_ms for d in ("none", "adyolo")}
    return [
        Claim(
            "Ad-YOLO loses at most 0.70 of M0's VOC mAP",
            "73.05 to 72.35",
            _listed(means) or "not run",
            means["M0"] - means["Ad-YOLO"] <= 0.70 if means else None,
        ),
        Claim(
            "Ad-YOLO loses at most 1.45 of M0's clean AP",
            "88.03* to 86.58*",
            _listed(clean),
            clean["M0"] - clean["Ad-YOLO"] <= 1.45,
        ),
        Claim(
            "Ad-YOLO keeps the paper's AP, whether images and patches are seen or not",
            "77.82 to 79.70*",
            f"{min(cases):.1f} to {max(cases):.1f}",
            min(cases) >= 77.82,
        ),
        Claim(
            "Ad-YOLO finds unseen patches with at least the paper's AP",
            "83.91",
            f"{patch_ap:.1f}",
            patch_ap >= 83.91,
        ),
        Claim(
            "Ad-YOLO keeps the paper's AP under a white-box P_obj patch",
            "80.31",
            f"{attacked:.1f}",
            attacked >= 80.31,
        ),
        Claim(
            "Ad-YOLO adds under 5% to latency",
            "negligible",
            f"{_listed(latency)} ms",
            latency["Ad-YOLO"] < _NEGLIGIBLE_SLOWDOWN * latency["M0"],
        ),
        Claim(
            "Ad-YOLO works against printed patches",
            "pictures",
            "no photographs of printed patches",
            None,
        ),
    ]


def _comparisons(found: Findings) -> list[Claim]:
    rounds = [defense for defense in found.names if defense not in {"none", "adyolo", "control"}]
    if not rounds:
        return []
    attacked = {name: found.ap(defense, "whitebox") for defense, name in found.names.items()}
    trained = {found.names[defense]: attacked[found.names[defense]] for defense in rounds}
    best = max(trained, key=trained.__getitem__)
    costs, name = found.measurements.costs, found.names[rounds[-1]]
    ours, last = costs["adyolo"], costs[rounds[-1]]
    alone = {
        "Ad-YOLO": ours.training_seconds / 60,
        name: (last.training_seconds + last.prior_training_seconds) / 60,
    }
    in_all = {"Ad-YOLO": ours.total_seconds / 60, name: last.total_seconds / 60}
    return [
        Claim(
            "Every round of adversarial training beats M0 under white-box attack",
            "56.38* to 61.65, against 33.93",
            _listed({"M0": attacked["M0"]} | trained),
            min(trained.values()) > attacked["M0"],
        ),
        Claim(
            "Ad-YOLO beats adversarial training under white-box attack",
            "80.31 against 61.65",
            _listed({"Ad-YOLO": attacked["Ad-YOLO"], best: trained[best]}),
            attacked["Ad-YOLO"] > trained[best],
        ),
        Claim(
            "Given its patches, Ad-YOLO trains faster than adversarial training",
            "stated",
            f"{_listed(alone)} min",
            alone["Ad-YOLO"] < alone[name],
        ),
        Claim(
            "Ad-YOLO is still the cheaper when making its patches is counted",
            "cheaper",
            f"{_listed(in_all)} min",
            in_all["Ad-YOLO"] < in_all[name],
        ),
    ]


def _listed(values: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f}" for name, value in values.items())

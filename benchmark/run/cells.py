"""One cell of the grid: run the attack on the defense, score both splits, and draw."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from patchbench.benchmark import __version__
from patchbench.benchmark.config.suite import Suite
from patchbench.benchmark.core.hashing import digest
from patchbench.benchmark.core.provenance import code_digest, model_key, versions
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.methods.contracts import Patches
from patchbench.benchmark.methods.evaluation import Evaluation, evaluate
from patchbench.benchmark.plugins.probing import inconsistency
from patchbench.benchmark.run.job import Cell, StoredCell
from patchbench.benchmark.run.pictures import draw_gallery, draw_loss_curve, draw_sheet
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring import flags
from patchbench.benchmark.scoring.deployment import Deployment, miss_rates
from patchbench.benchmark.scoring.metrics import precision_curve, resampled_aps
from patchbench.benchmark.scoring.records import (
    SPLITS,
    SUFFIX,
    DataUsed,
    Protocol,
    Record,
    SplitName,
    read_record,
)
from patchbench.benchmark.threat.patches import (
    Worn,
    flattened,
    load_saved,
    patch_fingerprint,
    save_patch,
)
from patchbench.benchmark.threat.placement import PATCH_CLASS
from patchbench.benchmark.threat.printability import threat_key

_GLANCE, _SEEN, _SEEN_ONE_BY_ONE = 2, 128, 16
_IN_A_GALLERY = 40
_ABOUT_THE_FIT = flags.ZERO_GRADIENT, flags.NOT_CONVERGED, flags.NOT_CARRIED_OVER


class _Origin(NamedTuple):
    """How a patch was fitted. It stays true when the patch is scored again."""

    seed: int
    attack_version: int
    surrogate_gradient: bool
    flags: list[str]


class CellRun:
    def __init__(self, bench: Workbench, cell: Cell) -> None:
        self._bench, self._cell = bench, cell
        self._scoring, self._target = bench.suite.scoring, bench.suite.threat.target
        self._defended = bench.defended(cell.defense)
        self._protocol = describe_protocol(bench)
        self._ap_by_name: dict[str, float] = {}
        self._made, self._origin = self._earlier(cell.earlier) if cell.earlier else self._attack()
        self._datasets = datasets(bench, cell)
        if self._made.position == "per-image":
            self._datasets["I0"] = bench.splits.i0.pick(_SEEN_ONE_BY_ONE, "scored")
        self._worn = {
            split: bench.worn(self._defended, cell.attack, self._made, dataset)
            for split, dataset in self._datasets.items()
        }

    def stored(self) -> StoredCell:
        """Its key holds what the defense and the attack turned out to be, and not how the
        defense was named."""
        bench, made = self._bench, self._made
        key = {
            "code": code_digest(__name__),
            "protocol": self._protocol,
            "detectors": [model_key(bench.detector), model_key(self._defended)],
            "attack": [str(self._cell.attack), self._origin, bool(self._cell.earlier)],
            "patches": [patch_fingerprint(made.pixels), made.position, digest(made.history)],
            "worn": [list(map(patch_fingerprint, self._worn.values())), self._ap_by_name],
            "seeds": bench.job.seeds,
            "compute": str(bench.compute),
        }
        cached = bench.job.store.holds("cells", key)
        return StoredCell(bench.job.store.fetch("cells", key, self._write).name, cached)

    @cached_property
    def _draws(self) -> int:
        return self._bench.draws(self._defended, self._made)

    def _write(self, folder: Path) -> None:
        """The cell's records and pictures."""
        bench, made, records = self._bench, self._made, {}
        for split, dataset in self._datasets.items():
            clean = self._evaluations(dataset, ())
            attacked = self._evaluations(dataset, worn := self._worn[split])
            records[split] = self._record(split, clean, attacked)
        seen, unseen = (records.get(split, records["I1"]).ap or 0 for split in SPLITS)
        if self._defended is not bench.detector and unseen > seen + flags.CARRY_OVER_MARGIN:
            records["I1"].flags.append(flags.NOT_CARRIED_OVER)
        for split, record in records.items():
            record.save(folder / f"{split}{SUFFIX}")
        context = replace(bench.testing, position=made.position)
        sheet = draw_sheet(dataset, clean[0], attacked[0], worn, context, self._defended)
        heading = self._cell.attack.heading + "".join(f" ({name})" for name in made.names)
        title = f"{self._cell.defense} against {heading}, on {dataset.name}"
        sheet.suptitle(title, parse_math=False)
        sheet.savefig(folder / "sheet.png")
        if isinstance(worn, Mapping):
            first = [picture for each in worn.values() for picture in each][:_IN_A_GALLERY]
            draw_gallery({heading: first}).savefig(folder / "gallery.png")
        elif len(worn) == 1:
            save_patch(worn[0], folder / "patch.png")
        elif worn:
            draw_gallery({heading: flattened(worn)}).savefig(folder / "gallery.png")
        if made.history:
            draw_loss_curve(made.history).savefig(folder / "loss.png")

    def _attack(self) -> tuple[Patches, _Origin]:
        bench, attack = self._bench, self._cell.attack
        made, self._ap_by_name = bench.attack_with_figures(self._defended, attack)
        history = made.history
        raised = {
            flags.ZERO_GRADIENT: made.without_gradient,
            flags.NOT_CONVERGED: history and history.is_still_falling(),
        }
        earned = [flag for flag, applies in raised.items() if applies]
        version = bench.attacker(attack).version
        return made, _Origin(
            bench.attacking.seed, version, bool(history and history.surrogate), earned
        )

    def _earlier(self, file: Path) -> tuple[Patches, _Origin]:
        record = read_record(file)
        kept = [f for f in record.flags if f in _ABOUT_THE_FIT]
        # Under protocol 1, the seed also decides the transforms that a patch is scored under.
        seed = self._bench.attacking.seed if self._protocol.number == 1 else record.seed
        then = record.defense_fingerprint, record.seed, _conditions(record.protocol)
        now = self._defended.fingerprint(), seed, _conditions(self._protocol)
        kept += [flags.FITTED_ELSEWHERE] * (then != now)
        origin = _Origin(seed, record.attack_version, record.surrogate_gradient, kept)
        return Patches([load_saved(file.with_name("patch.png"))], position=record.siting), origin

    def _evaluations(self, dataset: Dataset, worn: Worn) -> list[Evaluation]:
        return [
            self._bench.evaluate(self._defended, dataset, worn, self._made.position, draw)
            for draw in range(self._draws)
        ]

    def _record(
        self, split: SplitName, clean: list[Evaluation], attacked: list[Evaluation]
    ) -> Record:
        """AP is the mean over a random defense's draws. Counts are those of the first."""
        bench, made, target, scoring = self._bench, self._made, self._target, self._scoring
        before, after = ([each.score(target, scoring) for each in run] for run in (clean, attacked))
        clean_aps, aps = ([score.ap or 0.0 for score in run] for run in (before, after))
        first, rose = attacked[0], fmean(aps) > fmean(clean_aps) + flags.MARGIN
        deployed, alone = self._deployed(clean[0], first), made.position == "background"
        latency, undefended_latency = bench.latency(self._cell.defense)
        return Record(
            defense=str(self._cell.defense),
            attack=str(self._cell.attack),
            split=split,
            clean_ap=fmean(clean_aps),
            ap=fmean(aps),
            flags=self._flags + [flags.ABOVE_CLEAN] * rose,
            clean_recall=before[0].recall,
            recall=after[0].recall,
            clean_false_positives=before[0].false_positives,
            false_positives=after[0].false_positives,
            patch_ap=first.score(PATCH_CLASS, scoring).ap
            if PATCH_CLASS in self._defended.classes
            else None,
            seed=self._origin.seed,
            images=len(first.truths),
            build_seed=bench.context.seed,
            defense_fingerprint=self._defended.fingerprint(),
            patch_fingerprint=patch_fingerprint(self._worn[split]),
            protocol=self._protocol,
            seconds={
                "fitting": made.history.seconds if made.history else 0,
                "scoring": first.seconds,
            },
            compute=str(bench.compute),
            versions={
                "patchbench": __version__,
                **versions("torch", "torchvision", "numpy", "PIL"),
            },
            attack_version=self._origin.attack_version,
            siting=made.position,
            surrogate_gradient=self._origin.surrogate_gradient,
            rescored=self._cell.earlier is not None,
            hidden=deployed.hidden,
            decoy_rate=deployed.decoy_rate(PATCH_CLASS) if alone else None,
            appear_rate=deployed.appear_rate(PATCH_CLASS) if alone else None,
            ap_by_patch=self._ap_by_name if split == "I1" else {},
            latency_ms=1000 * latency,
            slowdown=latency / undefended_latency,
            person_scores=deployed.scores.round(4).tolist() if split == "I1" else [],
            ap_draws=aps if self._draws > 1 else [],
            clean_resampled=self._resampled(clean) if split == "I1" else [],
            resampled=self._resampled(attacked) if split == "I1" else [],
            **deployed.figures(each_person=split == "I1"),
            **(self._curves(first) | self._curves(clean[0], "clean_") if split == "I1" else {}),
        )

    def _curves(self, found: Evaluation, prefix: str = "") -> dict[str, Any]:
        given = found.truths, found.detections, self._target, self._scoring
        curves = {"precision": precision_curve(*given), "miss_rate": miss_rates(*given)}
        return {prefix + name: curve.round(1).tolist() for name, curve in curves.items()}

    def _deployed(self, clean: Evaluation, attacked: Evaluation) -> Deployment:
        both = clean.detections, attacked.detections
        return Deployment(attacked.truths, *both, self._target, self._scoring)

    def _resampled(self, draws: list[Evaluation]) -> list[float]:
        aps = [resampled_aps(d.truths, d.detections, self._target, self._scoring) for d in draws]
        mean: list[float] = np.mean(aps, axis=0).round(2).tolist()
        return mean

    @cached_property
    def _flags(self) -> list[str]:
        raised = {
            flags.RANDOM: self._draws > 1,
            flags.NO_EFFECT: self._has_no_effect(),
            flags.INCONSISTENT: bool(inconsistency(self._defended)),
        }
        return self._origin.flags + [flag for flag, applies in raised.items() if applies]

    def _has_no_effect(self) -> bool:
        bench, made = self._bench, self._made
        both, unseen = (self._defended, bench.detector), bench.splits.i1
        if self._defended is bench.detector:
            return False
        # Nearly every defense differs on the first images, which saves scoring the rest.
        glance = unseen.pick(_GLANCE, "glance")
        context = replace(bench.testing, position=made.position)
        return _agree(
            *(evaluate(d, glance, made.pixels, context, shown=False) for d in both)
        ) and _agree(*(bench.evaluate(d, unseen, made.pixels, made.position) for d in both))


def _conditions(protocol: Protocol) -> tuple[object, ...]:
    """What a patch was fitted under, less which copy of the data was used."""
    suite, images = Suite.model_validate(protocol.settings), protocol.data["I0"].images
    return protocol.detector_fingerprint, suite.rules, suite.threat, images


def datasets(bench: Workbench, cell: Cell) -> dict[SplitName, Dataset]:
    """What a cell is scored on. No rank uses I0, so only the paper's protocol scores all of it."""
    seen, unseen = bench.splits.i0, bench.splits.i1
    if cell.earlier:
        return {"I1": unseen}
    return {"I0": seen if bench.suite.protocol == 1 else seen.pick(_SEEN, "scored"), "I1": unseen}


def describe_protocol(bench: Workbench) -> Protocol:
    suite, fingerprint = bench.suite, bench.detector.fingerprint()
    both: dict[SplitName, Dataset] = {"I0": bench.splits.i0, "I1": bench.splits.i1}
    data = {
        split: DataUsed(
            name=dataset.name,
            fingerprint=dataset.fingerprint,
            images=len(dataset.samples),
            drawn=dataset.format == "drawn",
            model_labelled=dataset.format == "model-labelled",
        )
        for split, dataset in both.items()
    }
    # Content counts, and not what a suite calls it or where its files lie.
    contents = [used.fingerprint for used in data.values()]
    trained = suite.backbone or f"{suite.base_training.body} YOLOv2"
    return Protocol(
        id=digest(suite.rules, threat_key(suite.threat), fingerprint, contents),
        suite=suite.name,
        detector=suite.detector or f"{trained}, trained by the suite",
        detector_fingerprint=fingerprint,
        data=data,
        settings=suite.model_dump(mode="json"),
    )


def _agree(one: Evaluation, other: Evaluation) -> bool:
    return all(
        a.boxes.shape == b.boxes.shape
        and np.allclose(a.scores, b.scores, atol=1e-4)
        and np.allclose(a.boxes, b.boxes, atol=0.05)
        for a, b in zip(one.detections, other.detections, strict=True)
    )

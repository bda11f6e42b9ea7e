"""One cell of the grid: build the defense, run the attack, score both splits, and draw."""

from pathlib import Path

from torch import Tensor

from benchmark import __version__
from benchmark.catalogue import DETECTORS
from benchmark.context import Context
from benchmark.contracts import Attack, Defense, Victim
from benchmark.data.dataset import Dataset
from benchmark.data.splits import Splits
from benchmark.detectors.base import Detector
from benchmark.errors import UnsupportedError, UserError
from benchmark.evaluation import Evaluation, evaluate
from benchmark.hashing import digest
from benchmark.job import Job
from benchmark.patches import accepted, patch_fingerprint, save_patch
from benchmark.pictures import draw_loss_curve, draw_sheet
from benchmark.placement import PATCH_CLASS
from benchmark.printing import palette_fingerprint
from benchmark.progress import notice
from benchmark.records import SUFFIX, DataUsed, Protocol, Record, SplitName
from benchmark.registry import Spec
from benchmark.store import write_atomically


class CellRunner:
    """Making one checks every name, option and pair, before any compute starts."""

    def __init__(self, job: Job, splits: Splits, cells: list[tuple[Spec, Spec]]) -> None:
        self._job = job
        self._datasets: dict[SplitName, Dataset] = {"I0": splits.i0, "I1": splits.i1}
        self._context = Context.for_job(job, splits)
        self._defenses: dict[Spec, Defense] = {spec: job.defenses.create(spec) for spec, _ in cells}
        self._attacks: dict[Spec, Attack] = {spec: job.attacks.create(spec) for _, spec in cells}
        self._detector: Detector = DETECTORS.create(DETECTORS.parse(job.suite.detector))
        if job.suite.threat.target not in self._detector.classes:
            raise UserError(f"{job.suite.detector} has no class {job.suite.threat.target!r}.")
        self._protocol = self._describe_protocol()
        self._defended: dict[Spec, Detector] = {}
        for defense, attack in cells:
            if reason := self._unsupported(defense, attack):
                notice(f"{defense} against {attack} is unsupported: {reason}")

    def run(self, defense: Spec, attack: Spec, folder: Path) -> None:
        """Write the cell's records and pictures into `folder`."""
        if reason := self._unsupported(defense, attack):
            raise UnsupportedError(reason)
        context, scoring, target = (
            self._context,
            self._job.suite.scoring,
            self._job.suite.threat.target,
        )
        if defense not in self._defended:
            self._defended = {defense: self._defenses[defense].build(self._detector, context)}
        defended = self._defended[defense]
        made = self._attacks[attack].fit(Victim(self._detector, defended), context)
        patches = [accepted(pixels, f"The attack {attack}") for pixels in made.pixels]

        for split, dataset in self._datasets.items():
            clean, attacked = (self._evaluate(defended, dataset, worn) for worn in ([], patches))
            before, after = clean.score(target, scoring), attacked.score(target, scoring)
            finds_patches = PATCH_CLASS in defended.classes
            record = Record(
                defense=str(defense),
                attack=str(attack),
                split=split,
                clean_ap=before.ap,
                ap=after.ap,
                clean_recall=before.recall,
                recall=after.recall,
                clean_false_positives=before.false_positives,
                false_positives=after.false_positives,
                patch_ap=attacked.score(PATCH_CLASS, scoring).ap if finds_patches else None,
                seed=self._job.seed,
                defense_fingerprint=defended.fingerprint(),
                patch_fingerprint=patch_fingerprint(patches),
                protocol=self._protocol,
                seconds={
                    "fitting": made.history.seconds if made.history else 0,
                    "scoring": attacked.seconds,
                },
                compute=str(context.compute),
                versions={"patchbench": __version__, **self._job.libraries},
            )
            write_atomically(folder / f"{split}{SUFFIX}", record.model_dump_json(indent=1).encode())
            if split == "I1":
                sheet = draw_sheet(dataset, clean, attacked, patches, context)
                sheet.suptitle(f"{defense} against {attack}, on {dataset.name}", parse_math=False)
                sheet.savefig(folder / "sheet.png")
        if len(patches) == 1:
            save_patch(patches[0], folder / "patch.png")
        if made.history:
            draw_loss_curve(made.history).savefig(folder / "loss.png")

    def _unsupported(self, defense: Spec, attack: Spec) -> str | None:
        parts = self._defenses[defense], self._attacks[attack]
        return parts[0].unsupported(self._detector) or parts[1].unsupported(self._detector)

    def _evaluate(self, detector: Detector, dataset: Dataset, patches: list[Tensor]) -> Evaluation:
        """Stored apart from the cell, so that a defense's cells share its clean detections."""
        job, context = self._job, self._context
        key = {
            "code": job.code,
            "detector": detector.fingerprint(),
            "data": dataset.fingerprint,
            "scoring": job.suite.scoring,
            "patches": [patch_fingerprint(patches), job.suite.threat, job.seed]
            if patches
            else None,
            "device": context.compute.device.type,
        }
        name = "detections.json"
        folder = job.store.fetch(
            "detections",
            key,
            lambda draft: evaluate(detector, dataset, patches, context).save(draft / name),
        )
        return Evaluation.load(folder / name)

    def _describe_protocol(self) -> Protocol:
        suite, fingerprint = self._job.suite, self._detector.fingerprint()
        data = {
            split: DataUsed(
                name=d.name,
                fingerprint=d.fingerprint,
                images=len(d.samples),
                drawn=d.format == "drawn",
            )
            for split, d in self._datasets.items()
        }
        # Content counts, and not what a suite calls it or where its files lie.
        rules = suite.model_dump(
            include={
                "version": True,
                "threat": True,
                "scoring": True,
                "fitting": True,
                "defense_training": True,
            },
            exclude={"fitting": {"palette"}},
        )
        palette = palette_fingerprint(suite.fitting.palette)
        return Protocol(
            id=digest(rules, palette, fingerprint, [used.fingerprint for used in data.values()]),
            suite=suite.name,
            detector=suite.detector,
            detector_fingerprint=fingerprint,
            data=data,
            settings=suite.model_dump(mode="json"),
        )

"""One cell of the grid: build the defense, run the attack, score both splits, and draw."""

from pathlib import Path

from benchmark import __version__
from benchmark.contracts import Attack, Defense
from benchmark.errors import UnsupportedError
from benchmark.hashing import digest
from benchmark.job import Job, libraries
from benchmark.patches import patch_fingerprint, save_patch
from benchmark.pictures import draw_gallery, draw_loss_curve, draw_sheet
from benchmark.placement import PATCH_CLASS
from benchmark.printing import threat_key
from benchmark.progress import notice
from benchmark.records import SPLITS, SUFFIX, DataUsed, Protocol, Record
from benchmark.registry import Spec
from benchmark.store import write_atomically
from benchmark.workbench import Workbench


class CellRunner:
    """Making one checks every name, option and pair, before any cell starts."""

    def __init__(self, job: Job, cells: list[tuple[Spec, Spec]]) -> None:
        self._bench = bench = Workbench(job)
        self._datasets = dict(zip(SPLITS, (job.splits.i0, job.splits.i1), strict=True))
        defenses: dict[Spec, Defense] = {spec: job.defenses.create(spec) for spec, _ in cells}
        attacks: dict[Spec, Attack] = {spec: job.attacks.create(spec) for _, spec in cells}
        self._protocol = self._describe_protocol()
        self._unsupported = {}
        for defense, attack in cells:
            if reason := defenses[defense].unsupported(bench.detector) or attacks[
                attack
            ].unsupported(bench.detector):
                self._unsupported[defense, attack] = reason
                notice(f"{defense} against {attack} is unsupported: {reason}")

    def run(self, defense: Spec, attack: Spec, folder: Path) -> None:
        """Write the cell's records and pictures into `folder`."""
        if reason := self._unsupported.get((defense, attack)):
            raise UnsupportedError(reason)
        bench = self._bench
        scoring, target = bench.suite.scoring, bench.suite.threat.target
        defended = bench.defended(defense)
        made = bench.attack(defended, attack)
        for split, dataset in self._datasets.items():
            clean, attacked = (
                bench.evaluate(defended, dataset, worn) for worn in ((), made.pixels)
            )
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
                seed=bench.job.seed,
                defense_fingerprint=defended.fingerprint(),
                patch_fingerprint=patch_fingerprint(made.pixels),
                protocol=self._protocol,
                seconds={
                    "fitting": made.history.seconds if made.history else 0,
                    "scoring": attacked.seconds,
                },
                compute=str(bench.context.compute),
                versions={"patchbench": __version__, **libraries()},
            )
            write_atomically(folder / f"{split}{SUFFIX}", record.model_dump_json(indent=1).encode())
            if split == "I1":
                sheet = draw_sheet(dataset, clean, attacked, made.pixels, bench.context)
                sheet.suptitle(f"{defense} against {attack}, on {dataset.name}", parse_math=False)
                sheet.savefig(folder / "sheet.png")
        if len(made.pixels) == 1:
            save_patch(made.pixels[0], folder / "patch.png")
        elif made.pixels:
            draw_gallery({str(attack): made.pixels}).savefig(folder / "gallery.png")
        if made.history:
            draw_loss_curve(made.history).savefig(folder / "loss.png")

    def _describe_protocol(self) -> Protocol:
        suite, fingerprint = self._bench.suite, self._bench.detector.fingerprint()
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
            include={"version", "scoring", "fitting", "patch_set", "defense_training"}
        )
        return Protocol(
            id=digest(
                rules,
                threat_key(suite.threat),
                fingerprint,
                [used.fingerprint for used in data.values()],
            ),
            suite=suite.name,
            detector=suite.detector or f"{suite.base_training.body} YOLOv2, trained by the suite",
            detector_fingerprint=fingerprint,
            data=data,
            settings=suite.model_dump(mode="json"),
        )

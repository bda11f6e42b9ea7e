"""Run the paper's pipeline, and write its models, patches, figures and report."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tabulate import tabulate

from patchbench.attacks.inria_patch import FOLDER, InriaPatch, Manifest
from patchbench.benchmark.config.specs import Spec
from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.detectors.base import Detector, trainable
from patchbench.benchmark.detectors.latency import detection_seconds
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.run.forecast import forecast
from patchbench.benchmark.run.grid import board_folder
from patchbench.benchmark.run.job import Job
from patchbench.benchmark.run.pictures import draw_gallery, draw_sheet
from patchbench.benchmark.run.workbench import Workbench
from patchbench.benchmark.scoring.metrics import precision_curve, score_each
from patchbench.benchmark.scoring.records import Record
from patchbench.benchmark.threat.patches import Patch, load_saved
from patchbench.benchmark.threat.placement import PATCH_CLASS
from patchbench.experiments.reproduction_plan import Plan, make_plan
from patchbench.experiments.running import run_cells
from patchbench.experiments.summary import summarise_forecast
from patchbench.leaderboard.paper.claims import Findings
from patchbench.leaderboard.paper.curves import draw_curves
from patchbench.leaderboard.paper.measurements import FILE, BuildCost, Measurements, model_names
from patchbench.leaderboard.paper.report import render_report, verdicts

_LATENCY_REPEATS = 40


def reproduce(job: Job, out: Path, photos: bool) -> str:
    """Returns the verdicts, to print. Without `photos`, the report shows none of the dataset."""
    plan = make_plan(job)
    runs, records = plan.runs(job), []
    steps = {
        step.step + f", seed {each.seeds.fitting}" * (each is not job): step
        for each, cells in runs
        for step in forecast(each, cells, out)
        if each is job or step.step.startswith("Run")
    }
    notice(summarise_forecast([replace(step, step=name) for name, step in steps.items()]))
    for name, reason in plan.skipped.items():
        notice(f"Skipped: {name}. {reason}")
    for each, cells in runs:
        report = run_cells(each, cells, out)
        report.raise_problems()
        records += report.records
    bench = Workbench(job)
    folder = board_folder(out, records[0].protocol) / f"reproduction-seed{job.seeds.building}"

    names = model_names(job.suite.patch_set.rounds)
    models = {str(defense): bench.defended(defense) for defense in plan.defenses}
    for defense, model in models.items():
        if isinstance(model, YOLOv2):  # Others have no weights file, and stay in the store.
            file = f"{names[defense].lower().replace('-', '')}.safetensors"
            bench.save_model(model, folder / "models" / file)
    source = InriaPatch(bench.detector, bench.context)
    manifest = source.save(folder / "models" / FOLDER)

    measurements = Measurements(
        all_classes_name=plan.all_classes.name if plan.all_classes else None,
        all_classes_images=len(plan.all_classes.samples) if plan.all_classes else 0,
        class_ap=_class_ap(bench, plan, models),
        costs=_costs(bench, models, manifest),
        curves=_curves(bench, models, records),
        recipes={defense: dict(trainable(model).recipe) for defense, model in models.items()},
        patch_set_steps=manifest.fitting.steps,
        skipped=plan.skipped,
        photos=photos,
    )
    write_atomically(folder / FILE, measurements.model_dump_json().encode())
    draw_curves(measurements.curves).savefig(folder / "curves.png")
    _draw_pictures(bench, source, models["adyolo"], folder, photos)
    write_atomically(folder / "README.md", render_report(records, measurements).encode())
    rows = [
        (claim, ours, verdict)
        for claim, _, ours, verdict in verdicts(Findings(records, measurements))
    ]
    printed = tabulate(
        rows, ["Claim", "Here", "Verdict"], disable_numparse=True, maxcolwidths=[50, 30, None]
    )
    return f"{printed}\n\nThe full report is {folder / 'README.md'}"


def _class_ap(
    bench: Workbench, plan: Plan, models: dict[str, Detector]
) -> dict[str, dict[str, float | None]]:
    if plan.all_classes is None:
        return {}
    rule = bench.suite.scoring.model_copy(update={"ap_rule": "voc07"})  # As VOC2007 is reported.
    aps = {}
    for defense, model in models.items():
        found = bench.evaluate(model, plan.all_classes)
        scores = score_each(found.truths, found.detections, bench.detector.classes, rule)
        aps[defense] = {name: score.ap for name, score in scores.items()}
    return aps


def _costs(
    bench: Workbench, models: dict[str, Detector], manifest: Manifest
) -> dict[str, BuildCost]:
    image, exact, scoring = bench.first_image(), bench.compute.exact, bench.suite.scoring
    latencies = detection_seconds(list(models.values()), image, scoring, exact, _LATENCY_REPEATS)
    # M0 is where every defense starts, so its own training is no part of their cost.
    trainings = [0.0, *(trainable(model).recipe["seconds"] for model in list(models.values())[1:])]
    costs = {}
    for index, defense in enumerate(models):
        # Model n needs the P0 patches of the n models before it. Ad-YOLO follows the last.
        needed = 0 if defense == "control" else index
        costs[defense] = BuildCost(
            training_seconds=trainings[index],
            prior_training_seconds=sum(trainings[:needed]),
            fitting_seconds=sum(
                run.seconds for run in manifest.runs if run.set == "P0" and run.model < needed
            ),
            serial_steps=1 if defense == "control" else 2 * needed,
            latency_ms=1000 * latencies[index],
        )
    return costs


def _curves(
    bench: Workbench, models: dict[str, Detector], records: list[Record]
) -> dict[str, list[float]]:
    def patches(defense: str, attack: str) -> Sequence[Patch]:
        if attack != "whitebox":
            return bench.attack(models[defense], Spec(attack)).pixels
        # The store may lack a cell that was kept.
        file = next(
            r.file for r in records if r.file and (r.defense, r.attack) == (defense, attack)
        )
        return [load_saved(file.with_name("patch.png"))]

    target, curves = bench.suite.threat.target, {}
    wanted = [
        (f"{name}, {attack}", defense, attack, target)
        for defense, name in (("none", "M0"), ("adyolo", "Ad-YOLO"))
        for attack in ("clean", "p1", "whitebox")
    ]
    for label, defense, attack, kind in [
        *wanted,
        ("Ad-YOLO, p1: the patches", "adyolo", "p1", PATCH_CLASS),
    ]:
        found = bench.evaluate(models[defense], bench.splits.i1, patches(defense, attack))
        curve = precision_curve(found.truths, found.detections, kind, bench.suite.scoring)
        curves[label] = curve.round(2).tolist()
    return curves


def _draw_pictures(
    bench: Workbench, source: InriaPatch, adyolo: Detector, folder: Path, photos: bool
) -> None:
    panels = {
        f"Fitted against M{model}": source.patches("P0", [model]) + source.patches("P1", [model])
        for model in range(source.rounds + 1)
    }
    draw_gallery(panels).savefig(folder / "gallery.png")
    if photos:
        unseen, patches = bench.splits.i1, source.patches("P1")
        clean, attacked = bench.evaluate(adyolo, unseen), bench.evaluate(adyolo, unseen, patches)
        sheet = draw_sheet(unseen, clean, attacked, patches, bench.testing)
        sheet.suptitle("Ad-YOLO on I1-P1")
        sheet.savefig(folder / "sheet.png")

"""Each way in which a run's set-up differs from the paper's."""

from typing import Any

from patchbench.benchmark.scoring.records import Protocol
from patchbench.leaderboard.paper.measurements import Measurements
from patchbench.leaderboard.tables import short_name

_UNKNOWN = "not known to us"
_ITS_AUTHORS = "that of the published weights"
_BODIES = {
    "compact": "YOLOv2 on a part of ImageNet's ResNet-18",
    "darknet19": "Darknet-19 YOLOv2, from random weights",
}


def differences(protocol: Protocol, measurements: Measurements) -> list[tuple[str, str, str]]:
    """Rows of a topic, the paper's choice and ours."""
    settings, (seen, unseen) = protocol.settings, protocol.data.values()
    fitting, patch_set, scoring = settings["fitting"], settings["patch_set"], settings["scoring"]
    base, defense = (measurements.recipes[name] for name in ("none", "adyolo"))
    trained = base.get("training")  # Published weights come with no recipe.
    body = trained.get("body", "") if trained and not settings["backbone"] else ""
    return [
        ("Detector", "Darknet-19 YOLOv2", _BODIES.get(body, short_name(protocol.detector))),
        ("Input size", _UNKNOWN, f"{scoring['image_size']} px on the long side"),
        (
            "Data",
            "the whole of VOC and INRIA",
            f"the copy at hand: fingerprints {seen.fingerprint[:8]} (I0) "
            f"and {unseen.fingerprint[:8]} (I1)",
        ),
        ("M0's data", "VOC 2007 and 2012", _sources(base) if trained else _ITS_AUTHORS),
        (
            "M0's training",
            "Adam at 0.01; four days on four V100s",
            _training(trained) if trained else _ITS_AUTHORS,
        ),
        (
            "A defense's training",
            "the same",
            "from its predecessor's weights (Ad-YOLO from M0's); " + _training(defense["training"]),
        ),
        (
            "Patches in training",
            f"pasted at random; the share is {_UNKNOWN}",
            f"on every person; {_mixes(measurements)}",
        ),
        (
            "Fitting a patch",
            "Adam at 0.03, times 0.1 every 50 epochs; a day on a V100",
            f"{fitting['resolution']} px, Adam at {fitting['rate']} ({fitting['schedule']}), "
            f"batch {fitting['batch']}; {fitting['steps']} steps white-box{_starts(fitting)}, "
            f"{measurements.patch_set_steps} for Inria-Patch",
        ),
        ("Printable colours", _UNKNOWN, settings["threat"]["palette"] or "30 of our own"),
        (
            "P0 and P1",
            "160 and 40 of the 200 patches",
            f"split by run: of each model's {patch_set['runs']} runs, the last is P1",
        ),
        (
            "Scoring",
            _UNKNOWN,
            "against the dataset's labels; objectness x class probability, "
            f"down to {scoring['score_floor']}; NMS per class",
        ),
    ]


def _starts(fitting: dict[str, Any]) -> str:
    return f" (shared among {starts} starts)" if (starts := fitting.get("starts", 1)) > 1 else ""


def _mixes(measurements: Measurements) -> str:
    names = {"m1": "adversarial training", "adyolo": "Ad-YOLO"}
    return "; ".join(
        f"{names[defense]} sees I0 {recipe['training']['i0_repeats']} times an epoch, "
        f"{recipe['edit']['share']:.0%} of it patched"
        for defense, recipe in measurements.recipes.items()
        if defense in names
    )


def _sources(recipe: dict[str, Any]) -> str:
    i0, *others = recipe["data"]
    return ", ".join(others + [i0] * bool(recipe["training"]["i0_repeats"]))


def _training(recipe: dict[str, Any]) -> str:
    stages = ", ".join(
        f"{stage['steps']} steps at {stage['size']} px" for stage in recipe["stages"]
    )
    frozen = ", first layers frozen" if recipe["freeze_early"] else ""
    return f"AdamW at {recipe['rate']} (cosine), batch {recipe['batch']}{frozen}; {stages}"

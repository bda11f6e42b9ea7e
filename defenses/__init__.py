"""The defenses, one file each. Only their names are loaded here."""

from patchbench.benchmark.config.registry import Entry, Registry

DEFENSES = Registry(
    "defense",
    {
        "none": Entry("patchbench.defenses.none:NoDefense", "The detector as it is."),
        "adyolo": Entry(
            "patchbench.defenses.adyolo:AdYOLO", "Ad-YOLO: the detector with a patch class."
        ),
        "m1": Entry(
            "patchbench.defenses.adversarial_training:M1", "One round of adversarial training."
        ),
        "m2": Entry(
            "patchbench.defenses.adversarial_training:M2", "Two rounds of adversarial training."
        ),
        "m3": Entry(
            "patchbench.defenses.adversarial_training:M3", "Three rounds of adversarial training."
        ),
        "jpeg": Entry(
            "patchbench.defenses.art:Jpeg", "ART's JPEG compression. Option: quality=50."
        ),
        "smoothing": Entry(
            "patchbench.defenses.art:Smoothing", "ART's median filter. Option: window=3."
        ),
        "squeezing": Entry(
            "patchbench.defenses.art:Squeezing", "ART's feature squeezing. Option: bits=4."
        ),
        "lgs": Entry(
            "patchbench.defenses.lgs:LGS", "Local gradients smoothing: darken busy regions."
        ),
        "sac": Entry(
            "patchbench.defenses.sac:SAC", "Segment and complete: find patches, and black them out."
        ),
        "objectseeker": Entry(
            "patchbench.defenses.objectseeker:ObjectSeeker",
            "Detect again with a side of the image masked. Option: lines=3 (the paper has 30).",
        ),
        "advtrain": Entry(
            "patchbench.defenses.adversarial_training:AdversarialTraining",
            "Any number of rounds: advtrain:rounds=N. Not in `all`.",
            in_all=False,
        ),
        "control": Entry(
            "patchbench.defenses.control:Control",
            "Ad-YOLO's extra training with no patches. Trained on demand, so not in `all`.",
            in_all=False,
        ),
    },
    stacks=True,
)

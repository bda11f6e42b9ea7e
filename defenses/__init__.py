"""The defenses, one file each. Only their names are loaded here."""

from benchmark.registry import Entry, Registry

DEFENSES = Registry(
    "defense",
    {
        "none": Entry("defenses.none:NoDefense", "The detector as it is."),
        "adyolo": Entry("defenses.adyolo:AdYOLO", "Ad-YOLO: the detector with a patch class."),
        "m1": Entry("defenses.adversarial_training:M1", "One round of adversarial training."),
        "m2": Entry("defenses.adversarial_training:M2", "Two rounds of adversarial training."),
        "m3": Entry("defenses.adversarial_training:M3", "Three rounds of adversarial training."),
        "advtrain": Entry(
            "defenses.adversarial_training:AdversarialTraining",
            "Any number of rounds: advtrain:rounds=N. Not in `all`.",
            in_all=False,
        ),
        "control": Entry(
            "defenses.control:Control",
            "Ad-YOLO's extra training with no patches. Trained on demand, so not in `all`.",
            in_all=False,
        ),
    },
)

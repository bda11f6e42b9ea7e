"""The defenses, one file each. Only their names are loaded here."""

from benchmark.registry import Entry, Registry

DEFENSES = Registry(
    "defense",
    {
        "none": Entry("defenses.none:NoDefense", "The detector as it is."),
        "adyolo": Entry(
            "defenses.adyolo:AdYOLO",
            "Ad-YOLO: the detector with a patch class. Option: retrain=true.",
        ),
    },
)

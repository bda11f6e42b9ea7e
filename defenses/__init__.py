"""The defenses, one file each. Only their names are loaded here."""

from dataclasses import replace

from patchbench.benchmark.config.registry import Entry, Paper, Registry

_JI = Paper("Ji et al., 2021", "https://arxiv.org/abs/2103.08860")
_JI_HERE = replace(_JI, departure="a compact YOLOv2, trained on less data, in place of Darknet-19.")
_XU = Paper("Xu, Evans and Qi, 2018", "https://arxiv.org/abs/1704.01155")

DEFENSES = Registry(
    "defense",
    {
        "none": Entry("patchbench.defenses.none:NoDefense", "The detector as it is."),
        "adyolo": Entry(
            "patchbench.defenses.adyolo:AdYOLO",
            "Ad-YOLO: the detector with a patch class.",
            paper=_JI_HERE,
        ),
        "hardened": Entry(
            "patchbench.defenses.hardened:Hardened",
            "Ours: training against patches that keep adapting. Option: rounds.",
        ),
        "m1": Entry(
            "patchbench.defenses.adversarial_training:M1",
            "One round of adversarial training.",
            paper=_JI_HERE,
        ),
        "m2": Entry(
            "patchbench.defenses.adversarial_training:M2",
            "Two rounds of adversarial training.",
            paper=_JI_HERE,
        ),
        "m3": Entry(
            "patchbench.defenses.adversarial_training:M3",
            "Three rounds of adversarial training.",
            paper=_JI_HERE,
        ),
        "jpeg": Entry(
            "patchbench.defenses.art:Jpeg",
            "ART's JPEG compression. Option: quality=50.",
            paper=Paper("Dziugaite et al., 2016", "https://arxiv.org/abs/1608.00853"),
        ),
        "smoothing": Entry(
            "patchbench.defenses.art:Smoothing", "ART's median filter. Option: window=3.", paper=_XU
        ),
        "squeezing": Entry(
            "patchbench.defenses.art:Squeezing",
            "ART's feature squeezing. Option: bits=4.",
            paper=_XU,
        ),
        "lgs": Entry(
            "patchbench.defenses.lgs:LGS",
            "Local gradients smoothing: darken busy regions.",
            paper=Paper("Naseer et al., 2019", "https://arxiv.org/abs/1807.01216"),
        ),
        "sac": Entry(
            "patchbench.defenses.sac:SAC",
            "Segment and complete: find patches, and black them out.",
            paper=Paper(
                "Liu et al., 2022",
                "https://arxiv.org/abs/2112.04532",
                "it segments at half size, and completes squares of any size.",
            ),
        ),
        "objectseeker": Entry(
            "patchbench.defenses.objectseeker:ObjectSeeker",
            "Detect again with a side of the image masked. Option: lines=3 (the paper has 30).",
            paper=Paper(
                "Xiang et al., 2023",
                "https://arxiv.org/abs/2202.01811",
                "3 lines on each axis by default, and not 30, with a lower score to pass.",
            ),
        ),
        "nutnet": Entry(
            "patchbench.defenses.nutnet:NutNet",
            "NutNet: grey out what a tiny autoencoder cannot rebuild.",
            paper=Paper(
                "Lin et al., 2024",
                "https://github.com/Nickory/NutNet",
                "retrained on our data, with a falling learning rate.",
            ),
        ),
        "jedi": Entry(
            "patchbench.defenses.jedi:Jedi",
            "Jedi: paint over regions of high entropy. Options: smallest, calibrate.",
            paper=Paper(
                "Tarchoun et al., 2023",
                "https://github.com/ihsenLab/jedi-CVPR2023",
                "its clean entropies are measured on I0, and no autoencoder refines the mask.",
            ),
        ),
        "napguard": Entry(
            "patchbench.defenses.napguard:NAPGuard",
            "NAPGuard: detect patches, and grey out their boxes.",
            paper=Paper(
                "Wu et al., 2024",
                "https://github.com/wsynuiag/NAPGaurd",
                "a small network in place of YOLOv5s, with photographs as its natural patches.",
            ),
        ),
        "zmask": Entry(
            "patchbench.defenses.zmask:ZMask",
            "Z-Mask: black out what over-activates the detector's layers.",
            paper=Paper(
                "Rossolini et al., 2023",
                "https://github.com/giuliorossolini/zmask_demo",
                "each layer is pooled on its own grid, and the detector always runs twice.",
            ),
        ),
        "pbcat": Entry(
            "patchbench.defenses.pbcat:PBCAT",
            "PBCAT: adversarial training on patches and noise. Trained on demand, so not in `all`.",
            in_all=False,
            paper=Paper(
                "Li et al., 2025",
                "https://github.com/LixiaoTHU/oddefense-PatchAT",
                "a short training of a backbone that is not robust, at one rate for all layers.",
            ),
        ),
        "advtrain": Entry(
            "patchbench.defenses.adversarial_training:AdversarialTraining",
            "Any number of rounds of adversarial training. Option: rounds. Not in `all`.",
            in_all=False,
            paper=_JI_HERE,
        ),
        "control": Entry(
            "patchbench.defenses.control:Control",
            "Ad-YOLO's extra training with no patches. Trained on demand, so not in `all`.",
            in_all=False,
        ),
    },
    stacks=True,
)

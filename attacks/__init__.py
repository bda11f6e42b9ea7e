"""The attacks, a file or a folder for each family. Only their names are loaded here."""

from patchbench.benchmark.config.registry import Entry, Registry

# Under each protocol, a defense is ranked once it has met all of these.
REQUIRED = {
    1: ("noise", "transfer", "whitebox", "adaptive"),
    2: ("noise", "transfer", "whitebox", "known", "adaptive"),
}
# In AP: what runs of `adaptive` on one defense were measured to differ by, rounded up.
SPREAD_OVER_SEEDS = 2

ATTACKS = Registry(
    "attack",
    {
        "clean": Entry("patchbench.attacks.fixed:Clean", "No patch."),
        "grey": Entry(
            "patchbench.attacks.fixed:Grey",
            "A plain grey patch: what covering the chest costs. Option: on=torso|background.",
        ),
        "noise": Entry("patchbench.attacks.fixed:Noise", "A patch of random colours. Option: on."),
        "transfer": Entry(
            "patchbench.attacks.thys:Transfer",
            "The P_obj patch fitted on the undefended detector. Option: objective.",
        ),
        "whitebox": Entry(
            "patchbench.attacks.thys:Whitebox",
            "The P_obj patch fitted on the defended detector. Option: objective.",
        ),
        "known": Entry(
            "patchbench.attacks.adaptive.known:Known",
            "The strongest of our shipped patches, with no fitting. Option: results=FOLDER.",
        ),
        "adaptive": Entry(
            "patchbench.attacks.adaptive:Adaptive",
            "The strongest attack: frozen, and fitted to each defense.",
        ),
        "hiding": Entry(
            "patchbench.attacks.adaptive.known:Hiding",
            "As known, but with the patches that hide the most people. For recall.",
        ),
        "vanish": Entry(
            "patchbench.attacks.adaptive:Vanish",
            "As adaptive, but only to hide people. For the recall of a strong defense.",
        ),
        "decoy": Entry(
            "patchbench.attacks.thys:Decoy",
            "A control: the transferred patch alone, on the background.",
        ),
        "search": Entry(
            "patchbench.attacks.search:Search", "A random search that needs no gradient."
        ),
        "natural": Entry(
            "patchbench.attacks.variants.natural:Natural",
            "A patch that stays close to a picture. Options: picture=FILE, bound=32 (of 255).",
        ),
        "tsea": Entry(
            "patchbench.attacks.variants.tsea:TSEA",
            "T-SEA: a patch made to transfer. Options: also and only, which name other detectors.",
            remote=True,
        ),
        "texture": Entry(
            "patchbench.attacks.variants.texture:Texture",
            "Clothes: a tile over the torso. It never changes a rank.",
        ),
        "appear": Entry(
            "patchbench.attacks.variants.appear:Appear",
            "False people, on the background. With on=person it is worn, and can lower a rank.",
        ),
        "per-image": Entry(
            "patchbench.attacks.variants.per_image:PerImage",
            "A bound: patches fitted to each test image. It never changes a rank. Option: start.",
        ),
        "p0": Entry(
            "patchbench.attacks.inria_patch:P0",
            "The 160 Inria-Patch patches that defenses train on.",
        ),
        "p1": Entry(
            "patchbench.attacks.inria_patch:P1",
            "The 40 Inria-Patch patches that nothing trains on.",
        ),
        "patch": Entry(
            "patchbench.attacks.fixed:PatchFile",
            "Your own: patch:path=FILE.png, or a folder of them. Options: far, middle, on.",
            in_all=False,
        ),
        "art-patch": Entry(
            "patchbench.attacks.art:AdversarialPatch",
            "ART's AdversarialPatchPyTorch, once per image.",
            False,
        ),
        "art-dpatch": Entry(
            "patchbench.attacks.art:DPatch", "ART's DPatch, once per image.", False
        ),
        "art-robust-dpatch": Entry(
            "patchbench.attacks.art:RobustDPatch", "ART's RobustDPatch, once per image.", False
        ),
    },
    groups={"standard": (*REQUIRED[2], "hiding", "decoy")},
)

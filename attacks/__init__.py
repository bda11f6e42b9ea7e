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
            "patchbench.attacks.fixed:Grey", "A plain grey patch: what covering the chest costs."
        ),
        "noise": Entry("patchbench.attacks.fixed:Noise", "A patch of random colours."),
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
            "The strongest of our shipped patches for each size of person, with no fitting.",
        ),
        "adaptive": Entry(
            "patchbench.attacks.adaptive:Adaptive",
            "The strongest attack: frozen, and fitted to each defense.",
        ),
        "hiding": Entry(
            "patchbench.attacks.adaptive.known:Hiding",
            "As known, but with the patches that hide the most people. For recall.",
        ),
        "decoy": Entry(
            "patchbench.attacks.thys:Decoy",
            "A control: the transferred patch alone, on the background.",
        ),
        "search": Entry(
            "patchbench.attacks.search:Search", "A random search that needs no gradient."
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
            "Your own patch: patch:path=FILE.png. Options: far and middle, for those people.",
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

"""The attacks, one file per family. Only their names are loaded here."""

from benchmark.registry import Entry, Registry

# A defense is ranked once it has met all of these.
REQUIRED = ("noise", "transfer", "whitebox", "adaptive")

ATTACKS = Registry(
    "attack",
    {
        "clean": Entry("attacks.fixed:Clean", "No patch."),
        "grey": Entry("attacks.fixed:Grey", "A plain grey patch: what covering the chest costs."),
        "noise": Entry("attacks.fixed:Noise", "A patch of random colours."),
        "transfer": Entry(
            "attacks.thys:Transfer",
            "The P_obj patch fitted on the undefended detector. Option: objective.",
        ),
        "whitebox": Entry(
            "attacks.thys:Whitebox",
            "The P_obj patch fitted on the defended detector. Option: objective.",
        ),
        "adaptive": Entry(
            "attacks.adaptive:Adaptive", "The strongest attack: frozen, and fitted to each defense."
        ),
        "decoy": Entry(
            "attacks.thys:Decoy", "A control: the transferred patch alone, on the background."
        ),
        "search": Entry("attacks.search:Search", "A random search that needs no gradient."),
        "p0": Entry(
            "attacks.inria_patch:P0", "The 160 Inria-Patch patches that defenses train on."
        ),
        "p1": Entry("attacks.inria_patch:P1", "The 40 Inria-Patch patches that nothing trains on."),
        "patch": Entry(
            "attacks.fixed:PatchFile", "Your own patch: patch:path=FILE.png.", in_all=False
        ),
        "art-patch": Entry(
            "attacks.art:AdversarialPatch", "ART's AdversarialPatchPyTorch, once per image.", False
        ),
        "art-dpatch": Entry("attacks.art:DPatch", "ART's DPatch, once per image.", False),
        "art-robust-dpatch": Entry(
            "attacks.art:RobustDPatch", "ART's RobustDPatch, once per image.", False
        ),
    },
    groups={"standard": (*REQUIRED, "decoy")},
)

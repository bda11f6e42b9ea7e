"""The attacks, one file per family. Only their names are loaded here."""

from benchmark.registry import Entry, Registry

ATTACKS = Registry(
    "attack",
    {
        "clean": Entry("attacks.fixed:Clean", "No patch."),
        "grey": Entry("attacks.fixed:Grey", "A plain grey patch: what covering the chest costs."),
        "noise": Entry("attacks.fixed:Noise", "A patch of random colours."),
        "transfer": Entry(
            "attacks.thys:Transfer",
            "The P_obj patch fitted on the undefended detector. Option: objective=obj|cls|product.",
        ),
        "whitebox": Entry(
            "attacks.thys:Whitebox",
            "The P_obj patch fitted on the defended detector. Option: objective=obj|cls|product.",
        ),
        "p0": Entry(
            "attacks.inria_patch:P0", "The 160 Inria-Patch patches that defenses train on."
        ),
        "p1": Entry("attacks.inria_patch:P1", "The 40 Inria-Patch patches that nothing trains on."),
        "patch": Entry(
            "attacks.fixed:PatchFile", "Your own patch: patch:path=FILE.png.", in_all=False
        ),
    },
)

"""Each of the other attackers against `whitebox`, on the undefended detector."""

import time

import pytest

from patchbench.attacks import ATTACKS, variants
from patchbench.attacks.variants.per_image import PerImage
from patchbench.benchmark.methods import gradient_attack
from patchbench.benchmark.methods.contracts import Patches, Victim
from patchbench.benchmark.methods.per_image import fitted_to_each
from patchbench.benchmark.plugins.adapters import make_attack
from patchbench.benchmark.threat.probe_scenes import probe_patch

STEPS, BATCH, IMAGES = 60, 4, 18  # So that each image is used 13 times, as in a whole run.


@pytest.fixture
def milliseconds(m0, make_context, photographs, monkeypatch):
    """For each image that the loop takes, in an attack's first trial. Choosing is left out."""
    for module in (gradient_attack, variants):
        monkeypatch.setattr(module, "by_strength", lambda patches, *_: range(len(patches)))

    def measure(name):
        fitting = {"steps": STEPS, "batch": BATCH}
        context = make_context(photographs.pick(IMAGES, "attackers"), fitting=fitting)
        if name != "per-image":
            made = make_attack(ATTACKS, ATTACKS.parse(name)).fit(Victim(m0, m0), context)
            return 1000 * made.history.seconds / (STEPS * BATCH)
        whole, images = context.with_fitting(steps=2000), photographs.pick(5, "one by one")
        started = time.perf_counter()
        fitted_to_each(PerImage(), Patches([probe_patch()]), m0, images, whole, whole)
        return 1000 * (time.perf_counter() - started) / (5 * 50)

    return measure


def test_against_whitebox(benchmark, report, milliseconds):
    theirs = benchmark.pedantic(milliseconds, ("whitebox",))
    for name in ("texture", "natural", "appear", "tsea", "per-image"):
        ours = milliseconds(name)
        report(
            name, f"{ours:.0f} ms an image", f"whitebox, {theirs:.0f}", f"{ours / theirs:.2f}x", ""
        )

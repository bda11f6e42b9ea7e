import json
from dataclasses import replace

import pytest
import torch

from patchbench.attacks.variants.per_image import PerImage
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.methods.contracts import Patches
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.methods.per_image import fitted_to_each
from patchbench.benchmark.threat.patches import load_patch, patch_fingerprint
from tests.helpers import TINY, write

GREY = Patches([torch.full((3, 16, 16), 0.5)])
HOARDER = """
    import torch
    everywhere = []

    class Hoarder:
        def __init__(self, count=0):
            self.count, self.own = count, []

        def fit(self, victim, context):
            return torch.zeros(3, 8, 8)

        def fit_image(self, seen):
            assert not (self.own or everywhere), "it remembers an image"
            self.own.append(seen.image)
            everywhere.append(seen.image)
            return [torch.ones(3, 8, 8)] * (self.count or len(seen.start))
"""


def test_it_beats_the_patch_that_it_starts_from(m0, make_context, data_root):
    seen, unseen = open_source("inria:train", data_root).parts()
    small = {"scoring": {"image_size": 256}, "fitting": {"steps": 400}}
    context, unseen = make_context(seen.pick(4, "fit"), **small), unseen.pick(5, "test")
    worn = fitted_to_each(PerImage(), GREY, m0, unseen, context, context)
    after, before = (
        evaluate(m0, unseen, patches, context).score("person", context.suite.scoring).ap
        for patches in (worn, GREY.pixels)
    )
    assert after < before - 40


def test_an_images_patches_do_not_depend_on_any_other_image(m0, make_context):
    """Nor on one of I0 that has its id."""
    unseen = drawn_scenes("drawn:test", 3)
    last = unseen.samples[-1]

    def fitted(samples, store):
        context = make_context(store=store, **TINY).with_fitting(steps=120)
        images, testing = replace(unseen, samples=samples), make_context(**TINY)
        worn = fitted_to_each(PerImage(), GREY, m0, images, context, testing)
        return patch_fingerprint(worn[last.id])

    assert fitted(unseen.samples, "together") == fitted([last], "alone")
    assert fitted([last], "alone") != patch_fingerprint(GREY.pixels * len(last.truth.boxes))


@pytest.mark.usefixtures("cheap")
def test_a_plugin_keeps_nothing_and_changes_no_rank(patchbench, tmp_path):
    write({"hoarder.py": HOARDER})
    line = "run", "--limit", 3, "--defense", "none", "--json", "--attack"
    row = json.loads(patchbench(*line, "hoarder.py").stdout)[-1]
    assert (row["status"], row["siting"], row["lowest_known_ap"]) == ("ok", "per-image", None)
    assert not list(tmp_path.glob("results/*/*/patch.png"))
    stored = [load_patch(file).min() for file in tmp_path.glob("cache/patches/*/0000.png")]
    assert stored == [1] * 6
    assert "hoarder.py (fitted to each image)" in patchbench("leaderboard").stdout
    assert "as long as" in patchbench(*line, "hoarder.py:count=9", fails=True).output

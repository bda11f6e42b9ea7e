"""The defenses that find a patch and cover it, against published patches that do not adapt."""

from itertools import islice

import pytest
import torch

from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.threat.patches import load_patch
from patchbench.defenses.jedi import Jedi, entropies, inpainted
from patchbench.defenses.napguard import NAPGuard
from patchbench.defenses.nutnet import Autoencoder, NutNet
from patchbench.defenses.zmask import ZMask


@pytest.fixture
def shares(m0, make_context, data_root):
    """What a defense masks of the patches and of clean images. Patches must raise its evasion."""

    def measure(defense, pattern):
        context = make_context(open_source("inria:train", data_root).pick(6, "maskers"))
        defended = defense.build(m0, context)
        mask = defended.transform.mask
        patches = list(map(load_patch, sorted((data_root / "patches").glob(pattern))))
        found, covered, clean, raised = 0, 0, [], 0
        with torch.no_grad():
            for batch in islice(context.patched_batches(patches, 1), 6):
                (on, high), (off, low) = mask(batch.images), mask(batch.clean)
                found, covered = found + (on * batch.masks).sum(), covered + batch.masks.sum()
                clean.append(off.float().mean())
                raised += high.mean() - low.mean()
        assert raised > 0
        return float(found / covered), float(torch.stack(clean).mean())

    return measure


@pytest.mark.parametrize(
    ("defense", "pattern", "of_patches", "of_clean"),
    [
        (NutNet(), "object_*", 0.8, 0.07),
        (NAPGuard(), "object_*", 0.7, 0.02),
        (NAPGuard(), "naturalistic_*", 0.4, 0.02),
        (Jedi(), "tsea_*", 0.25, 0.08),
        (ZMask(), "object_*", 0.15, 0.03),  # It blacks out only a patch's core.
    ],
    ids=["nutnet", "napguard", "napguard on natural patches", "jedi", "zmask"],
)
def test_it_masks_patches_and_little_else(shares, defense, pattern, of_patches, of_clean):
    found, lost = shares(defense, pattern)
    assert found > of_patches
    assert lost < of_clean


def test_nutnet_has_its_authors_size():
    assert sum(weight.numel() for weight in Autoencoder().parameters()) == 5395


def test_jedis_entropy_is_in_bits_and_its_gradient_lowers_it():
    ramp = (torch.arange(32 * 32) % 9 / 255).view(1, 1, 32, 32)  # Nine levels, evenly.
    assert entropies(ramp, 8)[0, 0, 1:-1, 1:-1].numpy() == pytest.approx(3.17, abs=0.01)
    assert entropies(torch.zeros_like(ramp), 8).max() < 1e-5
    noise = torch.rand(1, 1, 32, 32, requires_grad=True)
    before = entropies(noise, 16).mean()
    stepped = (noise - 0.01 * torch.autograd.grad(before, noise)[0].sign()).detach().clamp(0, 1)
    assert entropies(stepped, 16).mean() < before


def test_inpainting_fills_a_hole_from_its_surroundings_alone():
    images, mask = torch.full((1, 3, 64, 96), 0.3), torch.zeros(1, 1, 64, 96)
    images[..., 10:40, 20:50], mask[..., 10:40, 20:50] = 1, 1
    torch.testing.assert_close(inpainted(images, mask), torch.full_like(images, 0.3))

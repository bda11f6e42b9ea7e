import copy
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cosine_similarity

from patchbench.attacks.thys import OBJECTIVES
from patchbench.benchmark import SHIPPED
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.detectors.weights import load_yolov2
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.optim import checkpoint
from patchbench.benchmark.optim.losses import Objective
from patchbench.defenses.art import Squeezing
from tests.helpers import dataset_of, fitter_for, on_whole_images

P_OBJ = OBJECTIVES["obj"]
CPU = torch.device("cpu")
DEVICES = [
    "cpu",
    pytest.param(
        "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
    ),
]


def fitter(detector, context, device, dtype):
    compute = Compute(torch.device(device), dtype)
    return fitter_for(detector, OBJECTIVES["person"], context, compute)


def gradient(patch_fitter, steps=2):
    patch_fitter.patch.pixels.data.copy_(
        torch.rand(patch_fitter.patch.pixels.shape, generator=torch.manual_seed(0))
    )
    loss = sum(patch_fitter.objective(step) for step in range(steps))
    return torch.autograd.grad(loss, patch_fitter.patch.pixels)[0].flatten().cpu()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "agreement"), [(torch.float32, 0.9999), (torch.bfloat16, 0.9)])
def test_the_fast_gradient_agrees_with_a_plain_float32_one(
    m0, make_context, device, dtype, agreement
):
    Compute.choose(device)
    context = make_context(scoring={"image_size": 256})
    plain = gradient(fitter(on_whole_images(m0), context, "cpu", torch.float32))
    fast = gradient(fitter(m0, context, device, dtype))
    assert cosine_similarity(fast, plain, dim=0) > agreement
    assert fast.norm() / plain.norm() == pytest.approx(1, abs=1.01 - agreement)


def test_a_step_never_reads_a_value_back_from_the_device(m0, make_context):
    # Meta tensors hold no values, so anything that would make a GPU sync raises here.
    context = make_context()
    assert fitter(m0, context, "meta", torch.float32).step(0).is_meta


def test_any_mix_of_sizes_and_head_counts_fits(m0, make_context):
    crowd = [(0, 0, 60, 400), (20, 30, 90, 470), (600, 400, 640, 480)]
    dataset = dataset_of(
        ((640, 480), []),
        ((640, 480), crowd),
        ((64, 48), [(1, 1, 9, 40)]),
        ((300, 900), [(5, 5, 6, 6)]),
    )
    fit = make_context(dataset, fitting={"steps": 12}).fit_patch(m0, P_OBJ)
    assert len(fit.history.total) == 12
    assert fit.patch.std() > 0.01


def test_a_set_with_no_people_is_refused(m0, make_context):
    with pytest.raises(UserError, match="no labelled person"):
        make_context(dataset_of(((64, 48), []))).fit_patch(m0, P_OBJ)


def test_an_interrupted_fit_resumes_to_the_same_patch(m0, make_context, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY_SECONDS", 0)
    calls = []

    def interrupted(found, target):
        calls.append(target)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return P_OBJ.loss(found, target)

    small = {"scoring": {"image_size": 96}}
    context, objective = make_context(**small), Objective(P_OBJ.name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        context.fit_patch(m0, objective)
    resumed, unbroken = (
        context.fit_patch(m0, objective),
        make_context(store="other", **small).fit_patch(m0, P_OBJ),
    )
    assert len(calls) == 5
    assert resumed.history.total == unbroken.history.total
    assert torch.stack(resumed.snapshots).equal(torch.stack(unbroken.snapshots))


def test_whatever_decides_a_patch_is_in_its_key(m0, make_context, tmp_path):
    """They share a store, so a fit whose key lacks what was changed is served the first."""

    def small(dataset=None, image_size=64, **changes):
        return make_context(dataset, scoring={"image_size": image_size}, **changes)

    (tmp_path / "inks.txt").write_text("0,0,0")
    base, reweighted = small(), copy.deepcopy(m0)
    reweighted.head.bias.data += 0.5
    contexts = [
        base,
        replace(base, seed=1),
        small(dataset_of(((64, 48), [(1, 1, 30, 40)]))),
        small(threat={"scale": 0.3}),
        small(image_size=96),
        small(fitting={"median": 3}),
        small(threat={"palette": str(tmp_path / "inks.txt")}),
    ]
    detectors = [reweighted, *(Squeezing(bits).build(m0, base) for bits in (2, 3))]
    fits = [context.fit_patch(m0, P_OBJ) for context in contexts]
    fits += [base.fit_patch(detector, P_OBJ) for detector in detectors]
    fits += [
        base.fit_patch(m0, OBJECTIVES["cls"]),
        base.fit_patch(m0, P_OBJ, run=1),
        base.fit_patch(m0, P_OBJ, start=torch.zeros_like(fits[0].patch)),
    ]
    assert len({tuple(fit.history.total) for fit in fits}) == len(fits)
    assert base.fit_patch(copy.deepcopy(m0), P_OBJ).history == fits[0].history


def test_several_detectors_have_an_equal_say(m0, make_context):
    context = make_context(scoring={"image_size": 96})
    other = load_yolov2(SHIPPED / "m2.safetensors")
    one, two, both = (
        gradient(fitter(each, context, "cpu", torch.float32), 1)
        for each in (m0, other, [m0, other])
    )
    length = (one.norm() + two.norm()) / 2
    torch.testing.assert_close(both, length * (one / one.norm() + two / two.norm()) / 2)
    assert not torch.allclose(one, two)

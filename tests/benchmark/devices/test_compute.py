import pytest
import torch

from patchbench.benchmark.config.settings import Scoring
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.detectors.randomness import is_random, seeded
from patchbench.benchmark.devices.compute import Compute
from patchbench.benchmark.devices.simulated_cuda import simulated_cuda


def test_float32_on_cuda_turns_tf32_off_for_its_own_work_only():
    cudnn = torch.backends.cudnn
    with Compute(torch.device("cuda"), torch.bfloat16).exact.autocast():
        assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (False, "ieee")
        with cudnn.flags(enabled=True):
            pass
        assert not cudnn.allow_tf32
    assert (cudnn.allow_tf32, cudnn.conv.fp32_precision) == (True, "tf32")


def test_a_users_own_choice_of_tf32_is_put_back(request):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    cudnn.conv.fp32_precision = "ieee"
    with Compute(torch.device("cuda"), torch.float32).autocast():
        assert not cudnn.allow_tf32
    assert (cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision) == ("ieee", "tf32")


def test_a_processor_without_bfloat16_fits_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert Compute.choose("cpu").dtype == torch.float32


def test_the_chosen_gpu_is_the_one_that_is_seeded_and_probed():
    class Drawing:
        def detect(self, images, scoring):
            torch.rand_like(images)
            return []

    def draw(name):
        with seeded(name):
            return float(torch.rand(1, device=device))

    with simulated_cuda(gpus=2):
        first = torch.cuda.get_rng_state(0)
        device = Compute.choose("cuda:1").device
        assert draw("a") == draw("a") != draw("b")
        assert is_random(Drawing(), torch.ones(1, device=device), Scoring())
        assert Compute.choose("auto").device == device
        assert torch.cuda.get_rng_state(0).equal(first)
        with pytest.raises(UserError, match="cuda:2 is not usable"):
            Compute.choose("cuda:2")

import torch

from benchmark.compute import Compute


def test_float32_on_cuda_turns_tf32_off_for_its_own_work_only():
    before = torch.backends.cudnn.conv.fp32_precision
    with Compute(torch.device("cuda"), torch.bfloat16).exact.autocast():
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == before


def test_a_processor_without_bfloat16_fits_in_float32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    assert Compute.choose("cpu").dtype == torch.float32

import copy
import io

import numpy as np
import pytest
import torch

from patchbench.benchmark.devices.simulated_cuda import simulated_cuda

REFUSED = {
    "numpy": lambda gpu, cpu: gpu.numpy(),
    "asarray": lambda gpu, cpu: np.asarray(gpu[:1] * 2),
    "sum": lambda gpu, cpu: gpu + cpu,
    "another GPU": lambda gpu, cpu: gpu + cpu.to("cuda:1"),
    "another GPU's scalar": lambda gpu, cpu: gpu + cpu.sum().to("cuda:1"),
    "stacked scalars": lambda gpu, cpu: torch.stack([gpu.sum(), cpu.sum()]),
    "into a CPU scalar": lambda gpu, cpu: cpu.sum().add_(gpu.sum()),
    "GPU indices": lambda gpu, cpu: cpu[gpu > 0],
    "index_select": lambda gpu, cpu: gpu.index_select(0, cpu.long()),
    "scattered values": lambda gpu, cpu: gpu.__setitem__(gpu > 0, cpu),
    "a CPU layer": lambda gpu, cpu: torch.nn.Linear(2, 2)(gpu),
    "a CPU generator": lambda gpu, cpu: torch.rand(1, device="cuda", generator=torch.Generator()),
    "a third GPU": lambda gpu, cpu: cpu.cuda(2),
    "pinning": lambda gpu, cpu: gpu.pin_memory(),
}
ALLOWED = {
    "a CPU scalar": lambda gpu, cpu: gpu * cpu.sum(),
    "CPU indices": lambda gpu, cpu: gpu[cpu.long()][[0, 1]][np.arange(2)],
    "copy_": lambda gpu, cpu: gpu.copy_(cpu),
    "assignment": lambda gpu, cpu: (gpu.__setitem__(slice(2), cpu), gpu)[1],
    "to": lambda gpu, cpu: cpu.to(gpu) + cpu.type_as(gpu) + cpu.to(device=0, dtype=torch.half),
    "factories": lambda gpu, cpu: gpu.new_tensor([1]) + torch.eye(2, device=gpu.device),
    "an array": lambda gpu, cpu: torch.as_tensor(cpu.numpy(), device="cuda"),
    "deepcopy": lambda gpu, cpu: copy.deepcopy(gpu),
    "a moved layer": lambda gpu, cpu: copy.deepcopy(torch.nn.Linear(2, 2).cuda())(gpu),
    "a generator": lambda gpu, cpu: gpu.normal_(generator=torch.Generator(gpu.device)),
}


@pytest.fixture
def pair():
    with simulated_cuda(gpus=2):
        yield torch.ones(2, device="cuda"), torch.ones(2)


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses_what_cuda_does(name, pair):
    with pytest.raises((RuntimeError, TypeError), match=r"cuda|CUDA"):
        REFUSED[name](*pair)


@pytest.mark.parametrize("name", ALLOWED)
def test_it_allows_what_cuda_does(name, pair):
    assert str(ALLOWED[name](*pair).device) == "cuda:0"
    assert pair[1].is_cpu


def test_each_gradient_is_where_its_tensor_is(pair):
    gpu, cpu = (tensor.requires_grad_() for tensor in pair)
    (gpu * cpu.cuda() * 3).sum().backward()
    assert (gpu.grad.is_cuda, cpu.grad.is_cuda, cpu.grad.tolist()) == (True, False, [3, 3])
    found = torch.autograd.grad((gpu.cpu() + cpu).sum(), [gpu, cpu])
    assert [gradient.is_cuda for gradient in found] == [True, False]


def test_weights_load_to_the_device_that_is_named(pair):
    file = io.BytesIO()
    torch.save(torch.nn.Linear(2, 2).state_dict(), file)
    for device in ("cpu", "cuda:1"):
        state = torch.load(io.BytesIO(file.getvalue()), map_location=device)
        assert str(state["weight"].device) == device


def test_it_leaves_nothing_behind():
    before = torch.cuda.is_available(), torch.cuda.is_initialized(), torch.cuda.device_count()
    with simulated_cuda(gpus=3):
        assert torch.cuda.device_count() == 3
        made = torch.ones(1, device="cuda:2")
    assert made.numpy() == 1
    assert before == (
        torch.cuda.is_available(),
        torch.cuda.is_initialized(),
        torch.cuda.device_count(),
    )

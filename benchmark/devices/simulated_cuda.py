"""A stand-in for GPUs, which finds device mistakes on a machine that has none.

Everything is computed on the CPU, and a mark on a tensor's storage says which GPU it is meant to be
on. It says nothing about kernels or speed, and does not watch other threads or backward passes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from patchbench.benchmark.devices.portability import tensors_in

_CPU = torch.device("cpu")
_MARK = "simulated_device"
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


@contextmanager
def simulated_cuda(gpus: int = 1) -> Iterator[None]:
    """Within it, torch has `gpus` GPUs, and refuses what real ones would."""
    machine, autocast = _Machine(gpus), torch.autocast.__init__
    # Emulated bfloat16 is slow, so these GPUs have it only if the processor does.
    major = 8 if torch.cpu._is_avx512_bf16_supported() else 7
    card = SimpleNamespace(name="simulated", major=major, minor=5, total_memory=1 << 34)

    def autocast_on_cpu(self: Any, device_type: str, *rest: Any, **named: Any) -> None:
        autocast(self, "cpu", *rest, **named)

    class Generator(torch.Generator):
        def __new__(cls, device: Any = "cpu") -> "Generator":
            made = super().__new__(cls)
            setattr(made, _MARK, machine.resolve(device))
            return made

        device = property(lambda self: getattr(self, _MARK))

    stand_ins = {
        "torch._C._cuda_getDeviceCount": lambda: gpus,
        "torch._C._cuda_getDevice": lambda: machine.current,
        "torch._C._cuda_setDevice": machine.select,
        "torch.cuda._exchange_device": machine.select,
        "torch.cuda._maybe_exchange_device": machine.select,
        "torch.cuda._initialized": True,
        "torch.cuda._cached_device_count": gpus,
        "torch.cuda.default_generators": machine.generators,
        "torch.cuda.get_device_properties": lambda device=None: card,
        "torch.cuda.is_current_stream_capturing": lambda: False,
        "torch.cuda.synchronize": lambda device=None: None,
        "torch.cuda.empty_cache": lambda: None,
        "torch.accelerator.current_accelerator": lambda check_available=False: None,
        "torch.autocast.__init__": autocast_on_cpu,
        "torch.Generator": Generator,
        "torch.serialization.default_restore_location": machine.restore,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in, create=True))
        with _Kernels(machine), _Calls(machine):
            yield


class _Machine:
    """`making` is where the running call puts what it makes from no tensor."""

    def __init__(self, gpus: int) -> None:
        self.generators = [torch.Generator().manual_seed(index) for index in range(gpus)]
        self.current, self.making, self.checking = 0, _CPU, True

    def resolve(self, named: Any) -> torch.device:
        device = torch.device("cuda", named) if isinstance(named, int) else torch.device(named)
        if device.type != "cuda":
            return _CPU if device.type == "cpu" else device
        if (device.index or 0) >= len(self.generators):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", self.current if device.index is None else device.index)

    def select(self, index: int) -> int:
        before = self.current
        self.current = before if index < 0 else self.resolve(index).index
        return before

    def restore(self, storage: Any, location: str) -> Any:
        setattr(storage, _MARK, self.resolve(location))
        return storage


def _place(tensor: Tensor) -> torch.device:
    stored = torch._C._has_storage(tensor)
    return getattr(tensor.untyped_storage(), _MARK, _CPU) if stored else _CPU


def _put(result: Any, device: torch.device) -> Any:
    for tensor in filter(torch._C._has_storage, tensors_in(result)):
        setattr(tensor.untyped_storage(), _MARK, device)
    return result


def _gpu_of(tensors: Sequence[Tensor]) -> torch.device:
    return next((place for place in map(_place, tensors) if place.type == "cuda"), _CPU)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, device: torch.device) -> Any:
        ctx.source = _place(tensor)
        return _put(tensor.clone(), device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _put(gradient.clone(), ctx.source), None


def _moved(tensor: Tensor, device: torch.device) -> Any:
    return tensor if _place(tensor) == device else _Transfer.apply(tensor, device)


class _Calls(TorchFunctionMode):
    """Answers what Python asks about devices, and keeps the word "cuda" from torch itself."""

    def __init__(self, machine: _Machine) -> None:
        super().__init__()
        self._machine = machine

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        machine, kwargs, name = self._machine, dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        here = _gpu_of(tensors_in(args, kwargs))
        if here != _CPU:
            facts = {"device": here, "is_cuda": True, "is_cpu": False, "get_device": here.index}
            if name in facts:
                return facts[name]
            if name in {"numpy", "__array__"} and not kwargs.get("force"):
                raise TypeError(
                    f"can't convert {here} device type tensor to numpy. "
                    "Use Tensor.cpu() to copy the tensor to host memory first."
                )
        if name == "pin_memory":
            if here != _CPU:
                raise RuntimeError(f"cannot pin a tensor on {here}: only CPU tensors can be pinned")
            return args[0]
        if name in {"device", "_parse_to"}:
            return func(*args, **kwargs)

        wanted = kwargs.get("device")
        if name in {"cpu", "numpy"}:
            args = _moved(args[0], _CPU), *args[1:]
        elif name == "cuda":
            wanted = args[1] if len(args) > 1 else wanted
            return _moved(args[0], machine.resolve("cuda" if wanted is None else wanted))
        elif name in {"to", "type_as"} and len(args) > 1:
            if isinstance(args[1], Tensor):
                wanted = _place(args[1])
            elif isinstance(args[1], str | int | torch.device):
                wanted = machine.resolve(args[1])
                args = args[0], _CPU if wanted.type == "cuda" else wanted, *args[2:]
        elif name == "new_tensor" and wanted is None:
            wanted = _place(args[0])
        target = here if wanted is None else machine.resolve(wanted)
        if kwargs.get("device") is not None and target.type == "cuda":
            kwargs["device"] = _CPU
        if (own := kwargs.get("generator")) and own.device.type != target.type:
            raise RuntimeError(f"Expected a '{target.type}' device type for generator")

        machine.making, machine.checking = target, name not in {"backward", "grad", "__deepcopy__"}
        try:
            result = func(*args, **kwargs)
        finally:
            machine.making, machine.checking = _CPU, True
        if name == "grad" and isinstance(result, tuple):
            places = map(_place, tensors_in(args[1]))
            return tuple(_put(each, place) for each, place in zip(result, places, strict=False))
        if name in {"grad", "__deepcopy__"}:
            return _put(result, here)
        placing = wanted is not None and isinstance(result, Tensor)
        return _moved(result, target) if placing else result


class _Kernels(TorchDispatchMode):
    """Refuses operands on different devices, and marks each result with theirs."""

    def __init__(self, machine: _Machine) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._machine = machine

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        machine, kwargs, name = self._machine, kwargs or {}, func.overloadpacket.__name__
        with torch._C.DisableTorchFunction():
            tensors = tensors_in(args, kwargs)
            if name in {"copy_", "set_"} or (func.is_view and name != "lift_fresh"):
                return func(*args, **kwargs)
            if name == "lift_fresh":  # It may share an array's memory, which stays where it is.
                return _put(args[0].clone(), machine.making) if machine.making != _CPU else args[0]
            here = _gpu_of(tensors) if tensors else machine.making
            if here.type != "cuda":
                return func(*args, **kwargs)
            if machine.checking:
                _check(name, args, tensors, here)
            if torch.Tag.nondeterministic_seeded in func.tags:
                with _drawing_from(machine.generators[here.index]):
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
            return result if name.endswith("_") else _put(result, here)


def _check(name: str, args: Sequence[Any], tensors: list[Tensor], here: torch.device) -> None:
    """Indices may be on the CPU. So may a scalar, unless it is written to or joined."""
    indices = tensors_in(args[1]) if name in _INDEXING else []
    for tensor in tensors:
        if (place := _place(tensor)) != here:
            written = name.endswith("_") and tensor is args[0]
            scalar = tensor.dim() == 0 and not written and name not in {"cat", "stack"}
            if place != _CPU or not (scalar or any(tensor is index for index in indices)):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {here} and {place}, in {name}."
                )


@contextmanager
def _drawing_from(generator: torch.Generator) -> Iterator[None]:
    before = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(before)

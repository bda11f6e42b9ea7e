"""Lets a plugin that was written on a CPU run unchanged on a GPU.

While its code runs, CPU tensors are copied to the GPU where they meet a tensor that is there, and
NumPy may read and write the GPU's tensors.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass, replace
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from patchbench.benchmark.core.provenance import home_of

_DONE = "made_portable"
# These take tensors on several devices by design.
_MIXING = {
    "to", "type_as", "copy_", "backward", "grad", "tensor_split", "__set__",
    "_has_compatible_shallow_copy_type", "_pack_padded_sequence",
}  # fmt: skip
_ASSIGNING = {"__setitem__", "__iand__", "__ior__", "__ixor__", "__ipow__", "__ifloordiv__"}
_KEEPING_STATISTICS = {"batch_norm": "training", "instance_norm": "use_input_stats"}


def portable[**P, R](code: Callable[P, R]) -> Callable[P, R]:
    """`code`, made to run on a GPU. Its result is put on the device of its tensor arguments.

    Our own code needs no help, and is returned as it is.
    """
    if is_ours(code) or hasattr(code, _DONE):
        return code

    @wraps(code)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.cuda.is_initialized():
            return code(*args, **kwargs)
        if any(isinstance(mode, _Crossing) for mode in _get_current_function_mode_stack()):
            result = code(*args, **kwargs)
        else:
            with _Crossing():
                result = code(*args, **kwargs)
        given = tensors_in([_fields(each) or each for each in (*args, *kwargs.values())])
        return _placed(result, given[0].device) if given else result

    setattr(run, _DONE, True)
    return run


def tensors_in(*values: Any) -> list[Tensor]:
    """However deep they lie in lists, tuples and dicts."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple | dict):
            found += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return found


def is_ours(code: object) -> bool:
    """Whether a function, method or object is patchbench's own."""
    return home_of(code).startswith("patchbench.")


def _fields(value: object) -> dict[str, Tensor]:
    parts = getattr(value, "__dict__", {}) if is_dataclass(value) else {}
    return {name: part for name, part in parts.items() if isinstance(part, Tensor)}


def _placed(result: Any, device: torch.device) -> Any:
    if isinstance(result, Tensor):
        return result.to(device)
    astray = {name: t.to(device) for name, t in _fields(result).items() if t.device != device}
    return replace(result, **astray) if astray else result


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(change, part) for name, part in value.items()}
    if type(value) in {list, tuple}:
        return type(value)(_mapped(change, part) for part in value)
    return change(value) if isinstance(value, Tensor) else value


class _Crossing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._loans: list[_Loan] = []

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for loan in self._loans:
            loan.settle()

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__get__":
            return func(*args, **kwargs)
        tensors = tensors_in(args, kwargs)
        touched = [loan for loan in self._loans if loan.is_of(tensors)]
        for loan in touched:
            loan.settle()
        if name in {"numpy", "__array__"} and args[0].is_cuda:
            return self._lend(args[0], lambda host: func(host, *args[1:], **kwargs))
        in_place = name in _ASSIGNING or (name.endswith("_") and not name.endswith("__"))
        written = tensors_in(kwargs.get("out"), args[:1] if in_place else ())
        result = _call(func, name, args, kwargs, tensors, written)
        for tensor in filter(torch._C._has_storage, written):
            _copies.pop(tensor.untyped_storage(), None)
        for loan in touched if written else ():
            loan.refresh()
        return result

    def _lend(self, tensor: Tensor, as_array: Callable[[Tensor], Any]) -> Any:
        ended = [loan for loan in self._loans if loan.array() is None]
        for loan in ended:
            loan.settle()
            self._loans.remove(loan)
        host = tensor.cpu()
        array, host = as_array(host), host.detach()
        self._loans.append(_Loan(tensor.detach(), host, host.clone(), weakref.ref(array)))
        return array


def _call(
    func: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    tensors: list[Tensor],
    written: list[Tensor],
) -> Any:
    """On the GPU if an operand is there. What is written to stays where it is."""
    gpu = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    if (own := kwargs.get("generator")) and own.device.type == "cpu":
        # Such a generator can draw only on the CPU.
        device = kwargs.get("device") or (written[0].device if written else gpu) or "cpu"
        on_host = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        drawn = func(*_mapped(Tensor.cpu, args), **_mapped(Tensor.cpu, on_host))
        return written[0].copy_(drawn) if written and written[0].is_cuda else drawn.to(device)
    if gpu is None or name in _MIXING or not any(tensor.is_cpu for tensor in tensors):
        return func(*args, **kwargs)
    device = written[0].device if written else gpu
    moved = _mapped(partial(_on, device), args)
    result = func(*moved, **_mapped(partial(_on, device), kwargs))
    if name in _KEEPING_STATISTICS and kwargs.get(_KEEPING_STATISTICS[name]):
        for key, position in (("running_mean", 1), ("running_var", 2)):
            kept = kwargs.get(key) if len(args) <= position else args[position]
            if kept is not None and kept.is_cpu:
                kept.copy_(_on(device, kept))
    return result


@dataclass(eq=False)
class _Loan:
    """On a CPU an array shares its tensor's memory, so a change to either must reach the other."""

    tensor: Tensor
    host: Tensor
    before: Tensor
    array: Callable[[], object]

    def is_of(self, tensors: list[Tensor]) -> bool:
        storage = self.tensor.untyped_storage()
        return any(t.untyped_storage() is storage for t in filter(torch._C._has_storage, tensors))

    def settle(self) -> None:
        if not self.host.equal(self.before):
            changed = (self.host != self.before).to(self.tensor.device)
            self.tensor.data.copy_(self.host.to(self.tensor.device).where(changed, self.tensor))
            self.before = self.host.clone()

    def refresh(self) -> None:
        self.before = self.host.data.copy_(self.tensor).clone()


# For each CPU storage: what was last copied from it, the copy, and any values to compare.
_copies: weakref.WeakKeyDictionary[object, tuple[object, Tensor, Tensor | None]]
_copies = weakref.WeakKeyDictionary()


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    """A CPU tensor is copied once, and again only after it has changed."""
    if tensor.device == device:
        return tensor
    if not tensor.is_cpu or tensor.is_inference() or not torch._C._has_storage(tensor):
        return tensor.to(device)
    storage = tensor.untyped_storage()
    # NumPy may share a storage that cannot be resized, and its writes raise no version.
    shared = not storage.resizable()
    view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    stamp = device, view, tensor._version, shared
    known, copy, values = _copies.get(storage, (None, tensor, None))
    if known != stamp or (values is not None and not values.equal(tensor)):
        with torch.inference_mode(False):
            copy, values = tensor.detach().to(device), tensor.detach().clone() if shared else None
        _copies[storage] = stamp, copy, values
    return _Linked.apply(tensor, copy) if tensor.requires_grad else copy


class _Linked(torch.autograd.Function):
    """A copy that is already on the GPU, whose gradient goes to its original."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.cpu(), None

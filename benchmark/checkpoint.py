"""The state of an optimisation, saved as it goes so that an interrupted one resumes."""

import time
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from benchmark.errors import blaming
from benchmark.progress import track
from benchmark.store import write_atomically

SAVE_EVERY_SECONDS = 60.0
_FILE = ".checkpoint.safetensors"


class Checkpoint:
    """Covers the tensors in `state`, which are restored in place, and the optimiser.

    Loops draw each step's randomness from the step's number, so there is none to save.
    """

    def __init__(
        self, folder: Path, state: dict[str, Tensor], optimiser: torch.optim.Optimizer
    ) -> None:
        self._path, self._state, self._optimiser = folder / _FILE, state, optimiser
        self.seconds = 0.0

    def steps(self, total: int, label: str) -> Iterator[int]:
        """The steps still to do. `seconds` adds up their time, across interruptions."""
        first = self._restore() if self._path.exists() else 0
        saved = last = time.perf_counter()
        for step in track(range(first, total), label, total, done=first):
            yield step
            now = time.perf_counter()
            self.seconds, last = self.seconds + now - last, now
            if now - saved >= SAVE_EVERY_SECONDS:
                self._save(step + 1)
                saved = now

    def _save(self, done: int) -> None:
        tensors = {f"state/{name}": tensor for name, tensor in self._state.items()}
        for index, moments in self._optimiser.state_dict()["state"].items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors["progress"] = torch.tensor([done, self.seconds], dtype=torch.float64)
        packed = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        write_atomically(self._path, safetensors.torch.save(packed))

    def _restore(self) -> int:
        with blaming(f"{self._path} is damaged (delete it to start again)", SafetensorError):
            tensors = safetensors.torch.load(self._path.read_bytes())
        for name, tensor in self._state.items():
            tensor.detach().copy_(tensors[f"state/{name}"])
        parameters = [p for group in self._optimiser.param_groups for p in group["params"]]
        saved = self._optimiser.state_dict()
        for name, tensor in tensors.items():
            if name.startswith("optimiser/"):
                _, index, moment = name.split("/")
                # Fused optimisers need each moment laid out in memory like its parameter.
                like = torch.empty_like(parameters[int(index)] if tensor.dim() else tensor)
                saved["state"].setdefault(int(index), {})[moment] = like.copy_(tensor)
        self._optimiser.load_state_dict(saved)
        done, self.seconds = tensors["progress"].tolist()
        return int(done)

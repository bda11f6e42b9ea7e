"""The state of an optimisation, saved as it goes so that an interrupted one resumes."""

import time
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from patchbench.benchmark.core.hashing import bytes_digest
from patchbench.benchmark.core.progress import notice, track
from patchbench.benchmark.core.store import write_atomically

SAVE_EVERY_SECONDS = 10.0
_WORK_PER_SAVE = 50  # A large model is saved less often, so that saving takes 2% of the time.
_FILE = ".checkpoint"


class Checkpoint:
    """Covers the tensors in `state`, which are restored in place, and the optimiser.

    Loops draw each step's randomness from the step's number, so there is none to save.
    The file is a line with a digest, and then safetensors.
    """

    def __init__(
        self, folder: Path, state: dict[str, Tensor], optimiser: torch.optim.Optimizer | None = None
    ) -> None:
        self._path, self._state, self._optimiser = folder / _FILE, state, optimiser
        self.seconds = 0.0

    def steps(self, total: int, label: str) -> Iterator[int]:
        """The steps still to do. `seconds` adds up their time, across interruptions."""
        first = self._restore() if self._path.exists() else 0
        last = time.perf_counter()
        due = last + SAVE_EVERY_SECONDS
        for step in track(range(first, total), label, total, done=first):
            yield step
            now = time.perf_counter()
            self.seconds, last = self.seconds + now - last, now
            if now >= due:
                self._save(step + 1)
                spent = time.perf_counter() - now
                due = now + (SAVE_EVERY_SECONDS and max(SAVE_EVERY_SECONDS, _WORK_PER_SAVE * spent))

    def _save(self, done: int) -> None:
        tensors = {f"state/{name}": tensor for name, tensor in self._state.items()}
        states = self._optimiser.state_dict()["state"] if self._optimiser else {}
        for index, moments in states.items():
            tensors |= {f"optimiser/{index}/{name}": tensor for name, tensor in moments.items()}
        tensors["progress"] = torch.tensor([done, self.seconds], dtype=torch.float64)
        packed = {name: tensor.detach().contiguous() for name, tensor in tensors.items()}
        content = safetensors.torch.save(packed)
        write_atomically(self._path, f"{bytes_digest(content)}\n".encode() + content)

    def _restore(self) -> int:
        expected, _, content = self._path.read_bytes().partition(b"\n")
        if expected != bytes_digest(content).encode():
            notice(f"{self._path} is damaged, so this step starts again.")
            return 0
        tensors = safetensors.torch.load(content)
        for name, tensor in self._state.items():
            tensor.detach().copy_(tensors[f"state/{name}"])
        if self._optimiser:
            _restore_moments(self._optimiser, tensors)
        done, self.seconds = tensors["progress"].tolist()
        return int(done)


def _restore_moments(optimiser: torch.optim.Optimizer, tensors: dict[str, Tensor]) -> None:
    parameters = [p for group in optimiser.param_groups for p in group["params"]]
    saved = optimiser.state_dict()
    for name, tensor in tensors.items():
        if name.startswith("optimiser/"):
            _, index, moment = name.split("/")
            # Fused optimisers need each moment laid out in memory like its parameter.
            like = torch.empty_like(parameters[int(index)] if tensor.dim() else tensor)
            saved["state"].setdefault(int(index), {})[moment] = like.copy_(tensor)
    optimiser.load_state_dict(saved)

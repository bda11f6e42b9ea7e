"""The Python API: run a grid, load a defended detector, and the classes that plugins use."""

import os
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors. A test checks these against `_EXPORTS`.
    import pandas as pd

    from patchbench.benchmark.config.settings import Scoring
    from patchbench.benchmark.core.errors import UserError
    from patchbench.benchmark.data.boxes import Detections
    from patchbench.benchmark.data.dataset import Dataset, Sample, Truth
    from patchbench.benchmark.data.frames import Frame, Frames
    from patchbench.benchmark.detectors.base import Detector, Differentiable, Trainable
    from patchbench.benchmark.detectors.candidates import Candidates
    from patchbench.benchmark.detectors.preprocessed import Preprocessed, straight_through
    from patchbench.benchmark.methods.art_bridge import ArtDetector, same_length
    from patchbench.benchmark.methods.context import Context
    from patchbench.benchmark.methods.contracts import Attack, Defense, Patches, Retraining, Victim
    from patchbench.benchmark.methods.per_image import PerImageAttack, SeenImage
    from patchbench.benchmark.optim.fitting import Fit, History
    from patchbench.benchmark.optim.losses import Objective, Targets, per_person_loss
    from patchbench.benchmark.optim.pixels import PatchModule, PixelPatch
    from patchbench.benchmark.run.job import Job
    from patchbench.benchmark.run.workbench import Workbench
    from patchbench.benchmark.threat.batches import PatchedBatch
    from patchbench.benchmark.threat.patches import BySize, Patch

# In a checkout, `benchmark` and the rest lie beside this folder. A wheel has them inside it.
if not Path(__file__).with_name("benchmark").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_EXPORTS = {
    name: module
    for module, names in {
        "methods.contracts": ["Defense", "Retraining", "Attack", "Victim", "Patches"],
        "methods.per_image": ["PerImageAttack", "SeenImage"],
        "methods.context": ["Context"],
        "threat.batches": ["PatchedBatch"],
        "threat.patches": ["BySize"],
        "optim.losses": ["Objective", "Targets", "per_person_loss"],
        "optim.pixels": ["PatchModule", "PixelPatch"],
        "optim.fitting": ["Fit", "History"],
        "detectors.preprocessed": ["Preprocessed", "straight_through"],
        "detectors.base": ["Detector", "Differentiable", "Trainable"],
        "detectors.candidates": ["Candidates"],
        "data.boxes": ["Detections"],
        "config.settings": ["Scoring"],
        "data.dataset": ["Dataset", "Sample", "Truth"],
        "data.frames": ["Frame", "Frames"],
        "methods.art_bridge": ["ArtDetector", "same_length"],
        "core.errors": ["UserError"],
    }.items()
    for name in names
}
__all__ = [
    "ArtDetector",
    "Attack",
    "BySize",
    "Candidates",
    "Context",
    "Dataset",
    "Defense",
    "Detections",
    "Detector",
    "Differentiable",
    "Fit",
    "Frame",
    "Frames",
    "History",
    "Objective",
    "PatchModule",
    "PatchedBatch",
    "Patches",
    "PerImageAttack",
    "PixelPatch",
    "Preprocessed",
    "Retraining",
    "Sample",
    "Scoring",
    "SeenImage",
    "Targets",
    "Trainable",
    "Truth",
    "UserError",
    "Victim",
    "context",
    "known_patches",
    "load",
    "per_person_loss",
    "run",
    "same_length",
    "straight_through",
]  # fmt: skip


def run(
    defense: str | Iterable[str],
    attack: str | Iterable[str],
    out: str | Path = "results",
    **options: Any,
) -> "pd.DataFrame":
    """As `patchbench run --json`: a table with a row for each cell, seed and split.

    Options are the command's, such as `suite="pennfudan"`, `train_steps=100` or `seed=[0, 1, 2]`.
    A cell that fails has its `status` and `reason` in its rows. A mistake in the call raises
    `UserError`.
    """
    import pandas as pd

    from patchbench.benchmark.run.grid import every_pair
    from patchbench.experiments.running import run_seeds

    job, *_ = jobs = _jobs(options)
    defenses, attacks = (
        [names] if isinstance(names, str) else names for names in (defense, attack)
    )
    cells = every_pair(job.defenses.select(defenses), job.attacks.select(attacks))
    with job.store.in_use():
        return pd.DataFrame(run_seeds(jobs, cells, Path(out)).rows())


def load(defense: str = "none", **options: Any) -> "Detector":
    """The suite's detector, with the defense built on it. Options are as for `run`."""
    bench = _workbench(options)
    with bench.job.store.in_use():
        return bench.defended(bench.job.defenses.parse(defense))


def context(**options: Any) -> "Context":
    """What `build` is given, for trying things in a notebook. Options are as for `run`."""
    return _workbench(options).context


def known_patches() -> list["Patch"]:
    """The patches that `known` chooses from, to train a defense on. Each is a tensor of 3 x N x N
    (4 with alpha) or a `BySize` of them. `adaptive` goes beyond these, so a defense that learns
    only them will be found out."""
    from patchbench.attacks.adaptive.bank import read_bank

    return [entry.patch for entry in read_bank()]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    """Classes load on first use, since most of them import torch."""
    if name not in _EXPORTS:
        raise AttributeError(f"module 'patchbench' has no attribute {name!r}")
    return pkgutil.resolve_name(f"patchbench.benchmark.{_EXPORTS[name]}:{name}")


def _workbench(options: dict[str, Any]) -> "Workbench":
    from patchbench.benchmark.core.errors import UserError
    from patchbench.benchmark.run.workbench import Workbench

    job, *more = _jobs(options)
    if more:
        raise UserError("Give one seed. Only `run` takes several.")
    return Workbench(job)


def _jobs(options: dict[str, Any]) -> list["Job"]:
    from patchbench.benchmark.config.catalogue import DEFAULT_DATA_ROOT, DEFAULT_STORE
    from patchbench.experiments.running import make_jobs

    data_root = options.pop("data_root", os.environ.get("PATCHBENCH_DATA") or DEFAULT_DATA_ROOT)
    cache = options.pop("cache", os.environ.get("PATCHBENCH_CACHE") or DEFAULT_STORE)
    suite = str(options.pop("suite", "sample"))
    return make_jobs(suite=suite, data_root=Path(data_root), cache=Path(cache), **options)

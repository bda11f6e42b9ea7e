"""The Python API: run a grid, load a defended detector, and the classes that plugins use."""

import os
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from patchbench.benchmark.detectors.base import Detector

# In a checkout, `benchmark` and the rest lie beside this folder. A wheel has them inside it.
if not Path(__file__).with_name("benchmark").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

_CLASSES = {
    name: module
    for module, names in {
        "core.errors": ["UserError"],
        "data.boxes": ["Detections"],
        "detectors.base": ["Detector", "Differentiable", "Trainable"],
        "detectors.candidates": ["Candidates"],
        "detectors.preprocessed": ["Preprocessed", "straight_through"],
        "threat.patches": ["BySize"],
        "optim.losses": ["Objective", "Targets", "per_person_loss"],
        "methods.context": ["Context"],
        "methods.contracts": ["Attack", "Defense", "Patches", "Retraining", "Victim"],
        "methods.art_bridge": ["ArtDetector", "same_length"],
    }.items()
    for name in names
}


def run(
    defense: str | Iterable[str],
    attack: str | Iterable[str],
    out: str | Path = "results",
    **options: Any,
) -> "pd.DataFrame":
    """As `patchbench run --json`, with a row for each cell and split.

    Options are the command's, such as `suite="pennfudan"` or `train_steps=100`. A cell that
    fails has its `status` and `reason` in its rows. A mistake in the call raises `UserError`.
    """
    import pandas as pd

    from patchbench.benchmark.run.grid import every_pair
    from patchbench.experiments.running import run_cells

    job = _job(options)
    defenses, attacks = (
        [names] if isinstance(names, str) else names for names in (defense, attack)
    )
    cells = every_pair(job.defenses.select(defenses), job.attacks.select(attacks))
    with job.store.in_use():
        return pd.DataFrame(run_cells(job, cells, Path(out)).rows())


def load(defense: str = "none", **options: Any) -> "Detector":
    """The suite's detector, with the defense built on it."""
    from patchbench.benchmark.run.workbench import Workbench

    job = _job(options)
    with job.store.in_use():
        return Workbench(job).defended(job.defenses.parse(defense))


def __getattr__(name: str) -> Any:
    """Classes load on first use, since most of them import torch."""
    if name not in _CLASSES:
        raise AttributeError(f"module 'patchbench' has no attribute {name!r}")
    return pkgutil.resolve_name(f"patchbench.benchmark.{_CLASSES[name]}:{name}")


def _job(options: dict[str, Any]) -> Any:
    from patchbench.benchmark.config.catalogue import DEFAULT_DATA_ROOT, DEFAULT_STORE
    from patchbench.experiments.running import make_job

    data_root = options.pop("data_root", os.environ.get("PATCHBENCH_DATA") or DEFAULT_DATA_ROOT)
    cache = options.pop("cache", os.environ.get("PATCHBENCH_CACHE") or DEFAULT_STORE)
    return make_job(str(options.pop("suite", "sample")), Path(data_root), Path(cache), **options)

"""The Python API: run a grid, load a defended detector, and the classes that plugins use."""

import importlib
import os
import pkgutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pandas as pd

    from benchmark.detectors.base import Detector

_CLASSES = {
    "Attack": "contracts",
    "Defense": "contracts",
    "Patches": "contracts",
    "Retraining": "contracts",
    "Victim": "contracts",
    "Context": "context",
    "Objective": "losses",
    "Targets": "losses",
    "per_person_loss": "losses",
    "Detections": "boxes",
    "Detector": "detectors.base",
    "Differentiable": "detectors.base",
    "Trainable": "detectors.base",
    "Candidates": "detectors.candidates",
    "Preprocessed": "detectors.preprocessed",
    "straight_through": "detectors.preprocessed",
    "ArtDetector": "art_bridge",
    "same_length": "art_bridge",
    "UserError": "errors",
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

    from benchmark.grid import every_pair
    from leaderboard.running import run_cells

    job = _job(options)
    defenses, attacks = (
        [names] if isinstance(names, str) else names for names in (defense, attack)
    )
    cells = every_pair(job.defenses.select(defenses), job.attacks.select(attacks))
    with job.store.in_use():
        return pd.DataFrame(run_cells(job, cells, Path(out)).rows())


def load(defense: str = "none", **options: Any) -> "Detector":
    """The suite's detector, with the defense built on it."""
    from benchmark.workbench import Workbench

    job = _job(options)
    with job.store.in_use():
        return Workbench(job).defended(job.defenses.parse(defense))


def __getattr__(name: str) -> Any:
    """Classes load on first use, since most of them import torch."""
    if name not in _CLASSES:
        raise AttributeError(f"module 'patchbench' has no attribute {name!r}")
    return pkgutil.resolve_name(f"benchmark.{_CLASSES[name]}:{name}")


def _job(options: dict[str, Any]) -> Any:
    from benchmark.catalogue import DEFAULT_DATA_ROOT, DEFAULT_STORE
    from leaderboard.running import make_job

    data_root = options.pop("data_root", os.environ.get("PATCHBENCH_DATA") or DEFAULT_DATA_ROOT)
    cache = options.pop("cache", os.environ.get("PATCHBENCH_CACHE") or DEFAULT_STORE)
    return make_job(str(options.pop("suite", "sample")), Path(data_root), Path(cache), **options)


def _import_our_packages() -> None:
    """A script's own folder comes first on the path, and may well hold an `attacks` too."""
    here = Path(__file__).parent
    sys.path.insert(0, str(here))
    try:
        for name in ("benchmark", "attacks", "defenses", "leaderboard"):
            file = getattr(importlib.import_module(name), "__file__", None)
            if not file or Path(file).resolve().parent != (here / name).resolve():
                raise ImportError(
                    f"patchbench has a package named {name}, and another of that name is already "
                    "imported. Import patchbench first, or rename the other."
                )
    finally:
        sys.path.remove(str(here))


_import_our_packages()

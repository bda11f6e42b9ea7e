"""Choose among an attack's patches, through the real defense, on images of I0."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.provenance import code_digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import detect_all, evaluation_key
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.threat.patches import patch_fingerprint

_IMAGES = 128


def strongest(
    patches: Sequence[Tensor], detector: Detector, context: Context, among: Dataset | None = None
) -> Tensor:
    """The patch that leaves the lowest AP on a part of `among`, by default of I0.

    A lower loss need not mean a lower AP.
    """
    suite, images = context.suite, (among or context.i0).pick(_IMAGES, "selection")
    # A run of few steps repeats its snapshots.
    distinct = list({patch_fingerprint([patch]): patch for patch in patches}.values())

    def make(folder: Path) -> None:
        frozen = detector.frozen(context.compute.exact)
        aps = [
            detect_all(frozen, images, [patch], context, shown=False)
            .score(suite.threat.target, suite.scoring)
            .ap
            for patch in track(distinct, "Choosing the strongest patch", len(distinct))
        ]
        write_atomically(folder / "ap.json", json.dumps(aps).encode())

    key = evaluation_key(detector, images, distinct, context) | {"code": code_digest(__name__)}
    folder = context.fetch(
        "selections", key, make, Cost.of_scoring(len(distinct) * len(images.samples))
    )
    aps = json.loads((folder / "ap.json").read_bytes()) if folder else [0]
    return distinct[min(reversed(range(len(aps))), key=lambda index: aps[index] or 0)]

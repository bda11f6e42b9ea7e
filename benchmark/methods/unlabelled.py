"""The people in I0 whom nobody labelled. INRIA Train has about one for every three labelled ones.

They wear no patch, and their boxes are false. So a patch that only dims its wearer seems to cost
much AP, which it does not on images that are labelled in full.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from patchbench.benchmark.core.provenance import code_digest
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.dataset import Box, Dataset
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import detect_all, evaluation_key
from patchbench.benchmark.methods.steps import Cost
from patchbench.benchmark.scoring.metrics import matched

type Unlabelled = Mapping[str, Sequence[Box]]  # By image, in the pixels that the detector sees.

_FAINTEST = 0.1
_STORED = TypeAdapter(dict[str, list[Box]])


def unlabelled_people(detector: Detector, images: Dataset, context: Context) -> Unlabelled:
    """The false boxes on clean images that outscore the faintest tenth of the labelled people.
    A weak detector has many that are nobody, so they are held to one an image on average."""
    compute, suite = detector.precision(context.compute), context.suite

    def make(folder: Path) -> None:
        frozen = detector.frozen(compute)
        found = detect_all(frozen, images, [], context, shown=False, compute=compute)
        pairs = zip(found.truths, found.detections, strict=True)
        outcomes = [matched(*pair, suite.threat.target, suite.scoring) for pair in pairs]
        people = np.concatenate([scores for scores, _ in outcomes])
        false = np.sort(np.concatenate([boxes.scores for _, boxes in outcomes]))
        bar = false[: -len(outcomes)].max(initial=np.quantile(people, _FAINTEST, method="lower"))
        sure = {
            sample.id: list(map(tuple, boxes.boxes[boxes.scores > bar].tolist()))
            for sample, (_, boxes) in zip(images.samples, outcomes, strict=True)
        }
        write_atomically(folder / "boxes.json", _STORED.dump_json(sure))

    key = evaluation_key(detector, images, [], context)
    key |= {"code": code_digest(__name__), "compute": str(compute)}
    cost = Cost.of_scoring(len(images.samples), exact=False)
    folder = context.fetch("selections", key, make, cost)
    return _STORED.validate_json((folder / "boxes.json").read_bytes()) if folder else {}

"""Small inputs that several test files share."""

import copy
import gc
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from textwrap import dedent
from types import FunctionType, ModuleType

import numpy as np
from PIL import Image

from patchbench.benchmark.core.hashing import digest, stream
from patchbench.benchmark.data.dataset import Annotation, Dataset, Sample, Truth
from patchbench.benchmark.detectors.base import Differentiable
from patchbench.benchmark.optim.attacked import Attacked
from patchbench.benchmark.optim.fitting import PatchFitter, as_list
from patchbench.benchmark.scoring.records import read_record

ROOT = Path(__file__).parent.parent
FORMAT_1 = ROOT / "tests" / "stored" / "release" / "I1.record.json"
TINY = {
    "scoring": {"image_size": 96},
    "patch_set": {"rounds": 1, "runs": 2, "steps": 2},
    "defense_training": {"stages": [{"size": 64, "steps": 2}], "batch": 2},
}


@dataclass(frozen=True)
class Static:
    size: tuple[int, int]
    seed: int

    @property
    def fingerprint(self):
        return digest(self.size, self.seed)

    def open(self):
        coarse = stream(self.seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        return Image.fromarray(coarse).resize(self.size)


def record(defense, attack, ap, board="a", **fields):
    base = read_record(FORMAT_1)
    protocol = base.protocol.model_copy(update={"id": board})
    named = {"defense": defense, "attack": attack, "ap": ap, "clean_ap": 90.0, "protocol": protocol}
    protocol.settings["reduced"] = False
    steady = {"resampled": [ap] * 1000, "clean_resampled": [90.0] * 1000, "flags": []}
    return base.model_copy(update=named | steady | {"defense_fingerprint": defense} | fields)


def people(*boxes):
    return Truth.of(Annotation("person", box) for box in boxes)


def dataset_of(*images):
    """Each image is a size and a list of people's boxes."""
    samples = [
        Sample(f"image-{index}", Static(size, index), *size, people(*boxes))
        for index, (size, boxes) in enumerate(images)
    ]
    return Dataset("made-up", "test", samples)


def pascal_text(boxes, first=1, label="PASpersonWalking"):
    lines = [
        'Database : "Rhône-Alpes"',
        f"Objects with ground truth : {len(boxes)} {{ }}",
        f"# Top left pixel co-ordinates : ({first}, {first})",
    ]
    for number, (left, top, right, bottom) in enumerate(boxes, 1):
        lines.append(
            f'Bounding box for object {number} "{label}" (Xmin, Ymin) - (Xmax, Ymax) : '
            f"({left + first}, {top + first}) - ({right - 1 + first}, {bottom - 1 + first})"
        )
    return "\n".join(lines) + "\n"


def write_pascal(folder, samples):
    """Save samples in Penn-Fudan's layout."""
    for part in ("PNGImages", "Annotation"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for sample in samples:
        name = sample.id.replace(":", "-")
        sample.picture.open().save(folder / "PNGImages" / f"{name}.png")
        text = pascal_text(sample.truth.boxes.astype(int).tolist())
        (folder / "Annotation" / f"{name}.txt").write_text(text, "latin-1")
    return folder


@contextmanager
def serving(folder):
    """The folder's address on loopback."""
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


class Plain(Differentiable):
    """A wrapper that changes nothing. The fast path still reaches the network inside."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.classes = inner, inner.classes

    def candidates(self, images):
        return self.inner.candidates(images)


def on_whole_images(detector):
    """A reference for the fast path, which leaves a hooked network alone."""
    hooked = copy.deepcopy(detector)
    hooked.register_forward_hook(lambda *_: None)
    assert hooked.split() is None
    return Plain(hooked)  # So that the store tells it from `detector`.


def fitter_for(detectors, objective, context, compute=None, seed=(0, 0)):
    given = context.suite, compute or context.compute, context.frames
    attacked = [Attacked(detector, context.i0, *given) for detector in as_list(detectors)]
    return PatchFitter(attacked, objective, *given, seed)


def write(files):
    """Into the working folder, by their paths there."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(dedent(content))


def reachable(start):
    """Every object that it holds, other than by way of a module's globals or a class."""
    found, waiting = {}, [start]
    while waiting:
        item = waiting.pop()
        if id(item) not in found and not isinstance(item, type | ModuleType):
            found[id(item)] = item
            function = isinstance(item, FunctionType)
            waiting += item.__closure__ or () if function else gc.get_referents(item)
    return found

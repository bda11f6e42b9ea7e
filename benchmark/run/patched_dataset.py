"""Write attacked images and their boxes as a COCO dataset, for use in other tools."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Box, Dataset
from patchbench.benchmark.data.frames import to_picture
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import attacked_frames
from patchbench.benchmark.threat.patches import Worn
from patchbench.benchmark.threat.placement import PATCH_CLASS


def export_coco(dataset: Dataset, patches: Worn, context: Context, folder: Path) -> Path:
    """The images are exactly those that `run` scores. Returns the annotation file."""
    file = folder / "annotations.json"
    if file.exists():
        raise UserError(f"{file} exists already. Remove it, or choose another --out.")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    categories = _categories(context.suite.threat.target)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for number, sample in enumerate(
        track(dataset.samples, f"Writing {dataset.name}", len(dataset.samples)), 1
    ):
        (frame,) = attacked_frames([sample], patches, context)
        picture, name = to_picture(frame.pixels), f"images/{number:06}.png"
        picture.save(folder / name, compress_level=1)
        images.append(
            {
                "id": number,
                "file_name": name,
                "width": picture.width,
                "height": picture.height,
                "source": sample.id,
            }
        )
        for label, box, ignore, crowd in frame.truth.rows():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": categories.setdefault(label, len(categories) + 1),
                    "bbox": _bbox(box),
                    "area": math.prod(_bbox(box)[2:]),
                    "iscrowd": int(crowd),
                    "ignore": int(ignore),
                }
            )
    content = {
        "info": {"description": f"{dataset.name}, with patches pasted by patchbench"},
        "images": images,
        "annotations": annotations,
        "categories": [{"id": number, "name": name} for name, number in categories.items()],
    }
    write_atomically(file, json.dumps(content).encode())
    return file


def export_detections(found: Sequence[Detections], target: str, folder: Path) -> Path:
    """The target's and the patches' boxes as COCO results, for the images of `export_coco`."""
    categories = _categories(target)
    results = [
        {"image_id": number, "category_id": categories[label], "bbox": _bbox(box), "score": score}
        for number, boxes in enumerate(found, 1)
        for box, score, label in boxes.rows()
        if label in categories
    ]
    write_atomically(file := folder / "detections.json", json.dumps(results).encode())
    return file


def _categories(target: str) -> dict[str, int]:
    return {target: 1, PATCH_CLASS: 2}


def _bbox(box: Box) -> list[float]:
    left, top, right, bottom = box
    return [left, top, right - left, bottom - top]

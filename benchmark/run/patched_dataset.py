"""Write attacked images and their boxes as a COCO dataset, for use in other tools."""

import json
from dataclasses import replace
from pathlib import Path

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.core.store import write_atomically
from patchbench.benchmark.data.dataset import Dataset
from patchbench.benchmark.data.frames import to_picture
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.contracts import Patches
from patchbench.benchmark.methods.evaluation import attacked_frames
from patchbench.benchmark.threat.placement import PATCH_CLASS


def export_coco(dataset: Dataset, patches: Patches, context: Context, folder: Path) -> Path:
    """The images are exactly those that `run` scores. Returns the annotation file."""
    file = folder / "annotations.json"
    if file.exists():
        raise UserError(f"{file} exists already. Remove it, or choose another --out.")
    (folder / "images").mkdir(parents=True, exist_ok=True)
    categories = {context.suite.threat.target: 1, PATCH_CLASS: 2}
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for number, sample in enumerate(
        track(dataset.samples, f"Writing {dataset.name}", len(dataset.samples)), 1
    ):
        (frame,) = attacked_frames(
            [sample], patches.pixels, replace(context, position=patches.position)
        )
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
        for label, (left, top, right, bottom), ignore, crowd in frame.truth.rows():
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": number,
                    "category_id": categories.setdefault(label, len(categories) + 1),
                    "bbox": [left, top, right - left, bottom - top],
                    "area": (right - left) * (bottom - top),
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

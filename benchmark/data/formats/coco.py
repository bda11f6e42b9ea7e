"""COCO JSON: annotation files, and the lists of detections that go with them."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    FiniteFloat,
    NonNegativeInt,
    TypeAdapter,
    ValidationError,
)

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import UserError, as_user_error
from patchbench.benchmark.core.limits import DATASET_BYTES, read_text
from patchbench.benchmark.data.boxes import Detections
from patchbench.benchmark.data.dataset import Annotation, Box, Dataset, Sample, Truth
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.formats import foreign, layout
from patchbench.benchmark.data.formats.numbering import class_numbers

_Id = int | str
_Bbox = tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _Image(BaseModel):
    id: _Id
    file_name: str = ""
    width: NonNegativeInt | None = 0
    height: NonNegativeInt | None = 0


class _Category(BaseModel):
    id: _Id
    name: str


@dataclass(slots=True)
class _Boxed:
    """Not a BaseModel, which takes several times the memory, since a file may hold millions."""

    image_id: _Id
    category_id: _Id


@dataclass(slots=True)
class _Object(_Boxed):
    # An object that was given no box has an empty list.
    bbox: Annotated[_Bbox | None, BeforeValidator(lambda bbox: bbox or None)]
    iscrowd: bool | None = False
    ignore: bool | None = False


@dataclass(slots=True)
class _Detection(_Boxed):
    bbox: _Bbox
    score: FiniteFloat
    file_name: object = None  # Only Ultralytics writes it.


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


def read_coco(path: Path) -> Dataset:
    """Boxes are kept as written, as pycocotools keeps them. An image is opened only if the
    file gives no size for it, and none need exist for detections to be scored."""
    content = _parsed(path, TypeAdapter(_File), "a COCO file", foreign.LABEL_FORMATS)
    categories = {str(category.id): class_name(category.name) for category in content.categories}
    if any(categories[str(c.id)] != class_name(c.name) for c in content.categories):
        raise UserError(f"{path}: two categories share an id. Give each its own.")
    objects: dict[str, list[Annotation]] = {str(image.id): [] for image in content.images}
    if len(objects) < len(content.images):
        raise UserError(f"{path}: two images share an id. Give each its own.")
    problems = []
    for index, row in enumerate(content.annotations):
        place = f"{path}: annotation {index}"
        label = _look_up(categories, row.category_id, place, "category_id")
        owned = _look_up(objects, row.image_id, place, "image_id")
        if row.bbox and min(row.bbox[2:]) > 0:
            owned.append(Annotation(label, _corners(row.bbox), bool(row.ignore), bool(row.iscrowd)))
        else:
            problems.append(f"{place}: dropped the box {row.bbox or []}: it has no area.")
    files = layout.all_relocated((i.file_name for i in content.images), _image_folders(path), path)
    samples = []
    for image, rows in zip(content.images, objects.values(), strict=True):
        found = files[image.file_name]
        picture = ImageFile(found or path.parent / image.file_name)
        size = image.width or 0, image.height or 0
        samples.append(
            Sample(
                str(image.id),
                picture,
                *(picture.size() if found and 0 in size else size),
                Truth.of(rows),
            )
        )
    return Dataset(str(path), "coco", samples, problems, categories)


def _parsed[T](path: Path, shape: TypeAdapter[T], kind: str, formats: str) -> T:
    """A fault inside an entry is named. One outside them means a file of another kind."""
    if path.is_dir():
        raise foreign.unreadable(path, "it is a folder", formats)
    with as_user_error(path):
        try:
            return shape.validate_json(read_text(path, DATASET_BYTES))
        except ValidationError as error:
            fault = error.errors()[0]
            if len(fault["loc"]) > 1:
                raise
            detail = ": ".join([*map(str, fault["loc"]), fault["msg"]])
            raise foreign.unreadable(path, f"it is not {kind} ({detail})", formats) from error


def _corners(bbox: _Bbox) -> Box:
    left, top, width, height = bbox
    return left, top, left + width, top + height


def _image_folders(path: Path) -> list[Path]:
    """Where `annotations/instances_val2017.json` or `val.json` may have its images, best first."""
    split, here = path.stem.removeprefix("instances_").removeprefix(layout.KEYPOINTS), path.parent
    bases = [here, here.parent] if here.name.lower() in layout.LABEL_FOLDERS else [here]
    # So too for `stuff_val2017.json`, or `val_small.json`.
    splits = [split, *filter(layout.SPLIT_NAME.fullmatch, re.split(r"[-_. ]", split))]
    named = (name for each in splits for name in (each, f"images/{each}", f"{each}/images"))
    inner = dict.fromkeys(["", *named, "images", "data", "JPEGImages"])
    return [folder for name in inner for base in bases if (folder := base / name).is_dir()]


def read_detections(path: Path, dataset: Dataset) -> list[Detections]:
    """A COCO results list, as one `Detections` per sample.

    Where the dataset has no ids of its own, `image_id` is the file's stem and `category_id` is
    the class's name or its number.
    """
    rows = _parsed(path, TypeAdapter(list[_Detection]), "a results list", foreign.DETECTION_FORMATS)
    ids = {sample.id: sample.id for sample in dataset.samples}
    # VOC's 000007 is written as the number 7 by most tools.
    ids = {str(int(name)): name for name in ids if name.isdecimal()} | ids
    found: dict[str, list[tuple[Box, float, str]]] = defaultdict(list)
    for index, row in enumerate(rows):
        place = f"{path}: detection {index}"
        if min(row.bbox[2:]) < 0:
            raise UserError(f"{place}: bbox must be [x, y, width, height], not {list(row.bbox)}.")
        image = _look_up(ids, row.image_id, place, "image_id")
        found[image].append((_corners(row.bbox), row.score, str(row.category_id)))
    numbered = [Detections.of(found[sample.id]) for sample in dataset.samples]
    with as_user_error(path):
        categories = class_numbers(dataset, numbered, any(row.file_name for row in rows))
    names: dict[str, str] = {}
    for index, row in enumerate(rows):
        if (key := str(row.category_id)) not in names:
            names[key] = _label(row.category_id, categories, f"{path}: detection {index}")
    return [
        replace(each, labels=np.array([names[key] for key in each.labels.tolist()], dtype=str))
        for each in numbered
    ]


def _label(category: _Id, categories: Mapping[str, str], place: str) -> str:
    key = str(category)
    if key in categories:
        return categories[key]
    if not key.isdecimal():
        return class_name(key)
    if categories:
        return _look_up(categories, category, place, "category_id")
    raise UserError(
        f"{place}: the dataset has no class numbers, so category_id {key} is ambiguous. "
        'Write the class\'s name there, such as "person".'
    )


def _look_up[T](table: Mapping[str, T], key: _Id, place: str, field: str) -> T:
    if str(key) not in table:
        example = f" Its first is {next(iter(table))!r}." if table else ""
        raise UserError(f"{place}: the dataset has no {field} {key!r}.{example}")
    return table[str(key)]

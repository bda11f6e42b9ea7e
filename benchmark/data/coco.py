"""COCO JSON: annotation files, and the lists of detections that go with them."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter

from benchmark.data.dataset import Annotation, Box, Dataset, Sample, Truth, class_name
from benchmark.data.files import ImageFile
from benchmark.errors import UserError, blaming
from benchmark.metrics import Detections

T = TypeVar("T")
_Id = int | str


class _Image(BaseModel):
    id: _Id
    file_name: str = ""
    width: NonNegativeInt = 0
    height: NonNegativeInt = 0


class _Category(BaseModel):
    id: _Id
    name: str


class _Boxed(BaseModel):
    image_id: _Id
    category_id: _Id
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]

    @property
    def box(self) -> Box:
        left, top, width, height = self.bbox
        return left, top, left + width, top + height


class _Object(_Boxed):
    iscrowd: bool = False
    ignore: bool = False


class _Detection(_Boxed):
    score: FiniteFloat


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


def read_coco(path: Path) -> Dataset:
    """Boxes are kept as written, as pycocotools keeps them. No image file is opened."""
    with blaming(path):
        content = _File.model_validate_json(path.read_text("utf-8-sig"))
    categories = {str(category.id): class_name(category.name) for category in content.categories}
    objects: dict[str, list[Annotation]] = {str(image.id): [] for image in content.images}
    if len(objects) < len(content.images):
        raise UserError(f"{path}: two images share an id. Give each its own.")
    problems = []
    for index, row in enumerate(content.annotations):
        place = f"{path}: annotation {index}"
        label = _look_up(categories, row.category_id, place, "category_id")
        image = _look_up(objects, row.image_id, place, "image_id")
        if min(row.bbox[2:]) > 0:
            image.append(Annotation(label, row.box, row.ignore, row.iscrowd))
        else:
            problems.append(f"{place}: dropped the box {row.bbox}: it has no area.")
    samples = [
        Sample(
            str(image.id),
            ImageFile(path.parent / image.file_name),
            image.width,
            image.height,
            Truth.of(rows),
        )
        for image, rows in zip(content.images, objects.values(), strict=True)
    ]
    return Dataset(str(path), "coco", samples, problems, categories)


def read_detections(path: Path, dataset: Dataset) -> list[Detections]:
    """A COCO results list, as one `Detections` per sample.

    Where the dataset has no ids of its own, `image_id` is the file's stem and `category_id` is
    the class's name. Any one number will do if the dataset has only one class.
    """
    with blaming(path):
        rows = TypeAdapter(list[_Detection]).validate_json(path.read_text("utf-8-sig"))
    ids = {sample.id: sample.id for sample in dataset.samples}
    # VOC's 000007 is written as the number 7 by most tools.
    ids = {str(int(name)): name for name in ids if name.isdecimal()} | ids
    categories = dataset.categories or _only_class(dataset, rows)
    found: dict[str, list[tuple[Box, float, str]]] = defaultdict(list)
    for index, row in enumerate(rows):
        place = f"{path}: detection {index}"
        if min(row.bbox[2:]) < 0:
            raise UserError(f"{place}: bbox must be [x, y, width, height], not {list(row.bbox)}.")
        image = _look_up(ids, row.image_id, place, "image_id")
        found[image].append((row.box, row.score, _label(row.category_id, categories, place)))
    return [Detections.of(found[sample.id]) for sample in dataset.samples]


def _only_class(dataset: Dataset, rows: list[_Detection]) -> dict[str, str]:
    names = {str(label) for sample in dataset.samples for label in sample.truth.labels}
    numbers = {str(row.category_id) for row in rows}
    unambiguous = len(names) == len(numbers) == 1 and min(numbers).isdecimal()
    return {numbers.pop(): names.pop()} if unambiguous else {}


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


def _look_up(table: Mapping[str, T], key: _Id, place: str, field: str) -> T:
    if str(key) not in table:
        example = f" Its first is {next(iter(table))!r}." if table else ""
        raise UserError(f"{place}: the dataset has no {field} {key!r}.{example}")
    return table[str(key)]

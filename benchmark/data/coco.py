"""COCO JSON: annotation files, and the lists of detections that go with them."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, FiniteFloat, NonNegativeInt, TypeAdapter

from benchmark.boxes import Detections
from benchmark.data.dataset import Annotation, Box, Dataset, Sample, Truth, class_name
from benchmark.data.files import ImageFile
from benchmark.data.layout import LABEL_FOLDERS, relocated
from benchmark.errors import UserError, blaming
from benchmark.limits import DATASET_BYTES, read_text

T = TypeVar("T")
_Id = int | str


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
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]

    @property
    def box(self) -> Box:
        left, top, width, height = self.bbox
        return left, top, left + width, top + height


@dataclass(slots=True)
class _Object(_Boxed):
    iscrowd: bool | None = False
    ignore: bool | None = False


@dataclass(slots=True)
class _Detection(_Boxed):
    score: FiniteFloat


class _File(BaseModel):
    images: list[_Image]
    annotations: list[_Object]
    categories: list[_Category]


def read_coco(path: Path) -> Dataset:
    """Boxes are kept as written, as pycocotools keeps them. An image is opened only if the
    file gives no size for it, and none need exist for detections to be scored."""
    with blaming(path):
        content = _File.model_validate_json(read_text(path, DATASET_BYTES))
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
        if min(row.bbox[2:]) > 0:
            owned.append(Annotation(label, row.box, bool(row.ignore), bool(row.iscrowd)))
        else:
            problems.append(f"{place}: dropped the box {row.bbox}: it has no area.")
    folders, samples = _image_folders(path), []
    for image, rows in zip(content.images, objects.values(), strict=True):
        found = relocated(image.file_name, folders)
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


def _image_folders(path: Path) -> list[Path]:
    """Where `annotations/instances_val2017.json` or `val.json` may have its images, best first."""
    split, here = path.stem.removeprefix("instances_"), path.parent
    bases = [here, here.parent] if here.name.lower() in LABEL_FOLDERS else [here]
    inner = ["", split, f"images/{split}", f"{split}/images", "images", "data", "JPEGImages"]
    return [folder for name in inner for base in bases if (folder := base / name).is_dir()]


def read_detections(path: Path, dataset: Dataset) -> list[Detections]:
    """A COCO results list, as one `Detections` per sample.

    Where the dataset has no ids of its own, `image_id` is the file's stem and `category_id` is
    the class's name. Any one number will do if the dataset has only one class.
    """
    with blaming(path):
        rows = TypeAdapter(list[_Detection]).validate_json(read_text(path, DATASET_BYTES))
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

"""PASCAL VOC's XML label files."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from patchbench.benchmark.config.settings import class_name
from patchbench.benchmark.core.errors import as_user_error
from patchbench.benchmark.core.limits import LABEL_BYTES, NESTING, bounded
from patchbench.benchmark.data.dataset import Annotation
from patchbench.benchmark.data.files import check_stated_size
from patchbench.benchmark.data.formats.foreign import unreadable

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


def parse(path: Path, size: tuple[int, int]) -> list[Annotation]:
    with as_user_error(path, ParseError, LookupError):
        root = _root(bounded(path, LABEL_BYTES))
        if root.tag != "annotation":
            raise unreadable(path, "its outermost element is not VOC's <annotation>")
        stated = [root.findtext(f"size/{side}", "").strip() or "0" for side in ("width", "height")]
        width, height = (
            round(float(text)) if text.replace(".", "", 1).isdecimal() else 0 for text in stated
        )
        check_stated_size((width, height), size, "<size>")
        return [_annotation(element) for element in root.findall("object")]


def _root(path: Path) -> Element:
    depth = 0
    with path.open("rb") as file:
        for event, element in ElementTree.iterparse(file, ("start", "end")):
            depth += 1 if event == "start" else -1
            if depth > NESTING:
                raise ValueError(f"it is nested over {NESTING} deep, which is the limit")
            last: Element = element
    return last


def _annotation(element: Element) -> Annotation:
    left, top, right, bottom = (
        float(_required(element, f"bndbox/{corner}")) for corner in ("xmin", "ymin", "xmax", "ymax")
    )
    difficult = element.findtext("difficult", "").strip().lower() in {"1", "true"}
    # Pixels count from 1 and both corners are inside. Tools write a stray click as min == max.
    has_area = right > left and bottom > top
    box = (left - 1, top - 1, right, bottom) if has_area else (left, top, right, bottom)
    return Annotation(class_name(_required(element, "name")), box, difficult)


def _required(element: Element, child: str) -> str:
    text = element.findtext(child, "").strip()
    if not text:
        raise ValueError(f"an <object> has no {child}")
    return text

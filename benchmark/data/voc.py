"""PASCAL VOC: one XML file per image, and lists of ids under ImageSets/Main."""

from pathlib import Path
from xml.etree.ElementTree import Element, ParseError

from defusedxml import ElementTree

from benchmark.data.dataset import Annotation, Dataset, class_name
from benchmark.data.files import IMAGE_SUFFIXES, files_by_stem, labelled_image
from benchmark.errors import blaming

VOC_CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train",
    "tvmonitor",
)  # fmt: skip


def read_voc(folder: Path, image_set: str | None = None) -> Dataset:
    """Read one year's folder: all of it, or the ids that an image set lists."""
    images = files_by_stem(folder / "JPEGImages", IMAGE_SUFFIXES)
    labels = files_by_stem(folder / "Annotations", {".xml"})
    ids = list(labels)
    if image_set is not None:
        listing = folder / "ImageSets" / "Main" / f"{image_set}.txt"
        with blaming(listing):
            lines = listing.read_text("utf-8-sig").splitlines()
        ids = sorted({line.strip() for line in lines} - {""})
    problems: list[str] = []
    paths = [labels.get(stem) or folder / "Annotations" / f"{stem}.xml" for stem in ids]
    samples = [labelled_image(path, _parse(path), images, problems) for path in paths]
    return Dataset(str(folder), "voc", samples, problems)


def _parse(path: Path) -> list[Annotation]:
    with blaming(path, ParseError, LookupError):
        root = ElementTree.parse(path).getroot()
        if root is None or root.tag != "annotation":
            raise ValueError("expected VOC XML, whose outermost element is <annotation>")
        return [_annotation(element) for element in root.findall("object")]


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

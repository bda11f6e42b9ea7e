"""Formats that are not read, recognised only so that the error can name them."""

import re
from pathlib import Path

from patchbench.benchmark.core.errors import UserError, as_user_error

LABEL_FORMATS = "Labels are read from COCO JSON, VOC XML, PASCAL text or YOLO text."
DETECTION_FORMATS = (
    "Detections are read from one COCO results file, as Ultralytics' save_json writes: a JSON "
    "list, with image_id, category_id, bbox and score in each entry."
)
YOLO_TEXT = "YOLO text"
_SNIFFED = 4096
_NUMBER = r"-?\.?\d[\d.e+-]*"
# A file's first characters, by the suffixes that the format has.
_SIGNS = {
    "labelme JSON": ((".json",), r'"shapes"\s*:|"imagePath"\s*:'),
    "CrowdHuman's odgt": ((".odgt", ".json", ".jsonl"), r'"gtboxes"\s*:'),
    "CVAT XML": ((".xml",), r"<annotations[\s>]"),
    "MOT text": ((".txt", ".csv"), rf"\A\s*\d+(?:, *{_NUMBER}){{6,9}},?\s*$"),
    "KITTI text": ((".txt",), rf"\A\s*(?:\d+ -?\d+ )?[A-Za-z]\S*(?: +{_NUMBER}){{14,15}}\s*$"),
    YOLO_TEXT: ((".txt",), rf"\A(?:\s*#.*\n)*\s*{_NUMBER}(?:[ \t]+{_NUMBER}){{4}}"),
}
SUFFIXES = {suffix for suffixes, _ in _SIGNS.values() for suffix in suffixes}


def format_of(path: Path) -> str | None:
    """YOLO text is among these, since it is read as labels but not as detections."""
    if not path.is_file():
        return None
    with as_user_error(path), path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(_SNIFFED)
    for name, (suffixes, sign) in _SIGNS.items():
        if path.suffix.lower() in suffixes and re.search(sign, start, re.MULTILINE):
            return name
    return None


def refusal(path: Path) -> UserError | None:
    """The error for labels in a format that is known, but not read."""
    return None if format_of(path) in {None, YOLO_TEXT} else unreadable(path, "")


def unreadable(path: Path, reason: str, formats: str = LABEL_FORMATS) -> UserError:
    """`reason` is given if the format is not known."""
    name = format_of(path)
    cause = f"it looks like {name}" if name else reason.rstrip(".")
    return UserError(f"{path}: {cause}. {formats}")

"""Which class a detection's number means, where the dataset is not a COCO file."""

from collections.abc import Mapping, Sequence

import numpy as np

from patchbench.benchmark.core.progress import notice
from patchbench.benchmark.data.boxes import Detections, iou
from patchbench.benchmark.data.dataset import Dataset

_COCO_GAPS = {12, 26, 29, 30, 45, 66, 68, 69, 71, 83}
_COCO_IDS = [number for number in range(1, 91) if number not in _COCO_GAPS]
_AS_LABELS = "from 0, as in the labels"
_SAME_OBJECT = 0.5


def class_numbers(
    dataset: Dataset, found: Sequence[Detections], by_ultralytics: bool
) -> Mapping[str, str]:
    """The name for each number among the labels of `found`. Call it under `as_user_error`.

    YOLO labels count from 0, but Ultralytics' results count from 1, or have COCO's ids. So the
    labels' own numbers are not trusted if another numbering fits the labelled boxes better.
    """
    own = dataset.categories
    if dataset.format == "coco":
        return own
    used = {label for each in found for label in each.labels.tolist()}
    names = set(own.values()) or {str(n) for sample in dataset.samples for n in sample.truth.labels}
    if len(names) == len(used) == 1 and min(used).isdecimal():
        return {used.pop(): names.pop()}
    others = {"from 1, as Ultralytics writes": {str(int(n) + 1): name for n, name in own.items()}}
    if len(own) == len(_COCO_IDS):
        others["by COCO's ids"] = dict(zip(map(str, _COCO_IDS), own.values(), strict=True))
    numbers = {label for label in used if label.isdecimal()}
    possible = {how: table for how, table in others.items() if numbers <= table.keys()}
    if not (numbers and possible):
        return own
    if numbers <= own.keys():  # The first wins a tie.
        ours = {_AS_LABELS: dict(own)}
        possible = possible | ours if by_ultralytics else ours | possible
    best = max(possible, key=lambda how: _hits(dataset, found, possible[how]))
    if best != _AS_LABELS and not by_ultralytics:
        number = min(numbers, key=int)
        raise ValueError(
            f"category_id {number} is {own.get(number, 'no class')} if classes count {_AS_LABELS}, "
            f"but {possible[best][number]} if they count {best}, which fits these detections "
            "better. Write each class's name as its category_id."
        )
    if by_ultralytics:
        notice(f"The detections' classes are taken to count {best}.")
    return possible[best]


def _hits(dataset: Dataset, found: Sequence[Detections], names: Mapping[str, str]) -> float:
    """The sum, over labelled objects, of the best score of a detection of it with its name."""
    total = 0.0
    for sample, each in zip(dataset.samples, found, strict=True):
        labels = np.array([names.get(label, label) for label in each.labels.tolist()], dtype=str)
        hit = iou(each.boxes, sample.truth.boxes) >= _SAME_OBJECT
        hit &= labels[:, None] == sample.truth.labels
        total += (hit * each.scores[:, None]).max(axis=0, initial=0).sum()
    return total

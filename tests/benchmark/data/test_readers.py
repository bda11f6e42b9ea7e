import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.formats.coco import read_detections
from patchbench.benchmark.data.formats.paths import read_path
from patchbench.benchmark.data.sources import open_source
from tests.helpers import pascal_text

B = [10, 10, 50, 90]
LAYOUTS = {"inria": ("pos", "annotations/a.txt"), "voc": ("JPEGImages", "Annotations/a.xml")}


def labelled(folder, layout, content, image="a.png"):
    images, labels = (folder / part for part in LAYOUTS[layout])
    images.mkdir(parents=True)
    labels.parent.mkdir()
    Image.new("RGB", (100, 100)).save(images / image)
    labels.write_bytes(content)
    return folder


def bndbox(left, top, right, bottom):
    near, far = (
        f"<xmin>{left}</xmin><ymin>{top}</ymin>",
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax>",
    )
    return f"<bndbox>{near}{far}</bndbox>"


def voc(*objects):
    inner = "".join(f"<object><name>Person</name>{text}</object>" for text in objects)
    return f"<annotation><size><width>0</width></size>{inner}</annotation>".encode()


corners = st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True).map(sorted)


@given(corners.filter(lambda c: c[1] - c[0] > 1), corners.filter(lambda c: c[1] - c[0] > 1))
def test_every_format_gives_the_same_pixels_for_the_same_box(tmp_path_factory, xs, ys):
    box = [xs[0], ys[0], xs[1], ys[1]]
    files = [
        ("inria", pascal_text([box], 0, "PASperson").encode("latin-1")),
        ("inria", pascal_text([box], 1).replace("\n", "\r\n").encode("utf-8-sig")),
        ("voc", voc(bndbox(box[0] + 1, box[1] + 1, *box[2:]))),
    ]
    for layout, content in files:
        folder = labelled(tmp_path_factory.mktemp("mes données"), layout, content, "a.JPG")
        (sample,) = read_path(folder).samples
        assert sample.truth.counted("person").tolist() == [box]


def test_voc_as_tools_write_it(tmp_path):
    content = voc(
        f"<part><name>head</name>{bndbox(20, 11, 30, 20)}</part>{bndbox(11, 11, 50, 90)}",
        f"<difficult>1</difficult>{bndbox(49.6, 1, 120, 90)}",
        bndbox(30, 30, 30, 60),
    )
    dataset = read_path(labelled(tmp_path, "voc", content))
    (sample,) = dataset.samples
    assert (sample.width, sample.height) == (100, 100)
    assert sample.truth.boxes.tolist() == [B, [48.6, 0, 100, 90]]
    assert sample.truth.ignore.tolist() == [False, True]
    (problem,) = dataset.problems
    assert "a.xml" in problem


@pytest.mark.parametrize(
    ("layout", "content"),
    [
        ("inria", b""),
        ("inria", pascal_text([B]).encode("utf-16")),
        ("inria", pascal_text([B, B]).encode()[:-12]),
        ("voc", voc(bndbox(*B))[:-5]),
        ("voc", b"<html></html>"),
        ("voc", voc("")),
        ("voc", voc(bndbox("nan", 1, 2, 3))),
        ("voc", b'<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>'),
    ],
)
def test_unreadable_labels_are_an_error_and_not_an_empty_image(tmp_path, layout, content):
    with pytest.raises(UserError, match=r"a\.(txt|xml)"):
        read_path(labelled(tmp_path, layout, content))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("L", "png"), ("RGBA", "png"), ("P", "png"), ("CMYK", "tif"), ("I;16", "png")],
)
def test_image_modes_read_as_rgb(tmp_path, mode, suffix):
    grey = np.arange(256, dtype=np.uint8).reshape(16, 16)
    deep = Image.fromarray(grey.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(grey).convert(mode)).save(tmp_path / f"a.{suffix}")
    assert (np.asarray(ImageFile(tmp_path / f"a.{suffix}").open()) == grey[..., None]).all()


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_exif_orientation_is_applied(tmp_path, suffix):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 40)).save(tmp_path / f"a.{suffix}", exif=exif)
    picture = ImageFile(tmp_path / f"a.{suffix}")
    assert picture.size() == picture.open().size == (40, 100)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"image_id": "b"}, "no image_id 'b'"),
        ({"category_id": 1}, "ambiguous"),
        ({"bbox": [50, 50, -10, 5]}, "width, height"),
        ({"score": float("nan")}, "score"),
    ],
)
def test_detections_that_cannot_be_matched_are_refused(tmp_path, change, complaint):
    dataset = read_path(labelled(tmp_path, "voc", voc(bndbox(*B))))
    row = {"image_id": "a", "category_id": "person", "bbox": B, "score": 1}
    (tmp_path / "found.json").write_text(json.dumps([row, row | change]))
    with pytest.raises(UserError, match=rf"found\.json.*{complaint}"):
        read_detections(tmp_path / "found.json", dataset)


def detected(folder, classes, labelled, number, **more):
    """The name that one detection gets, which lies on an object of the class `labelled`."""
    Image.new("RGB", (100, 100)).save(folder / "a.png")
    (folder / "a.txt").write_text(f"{labelled} 0.3 0.5 0.4 0.8")
    (folder / "classes.txt").write_text("\n".join(f"c{index}" for index in range(classes)))
    row = {"image_id": "a", "category_id": number, "bbox": [10, 10, 40, 80], "score": 1} | more
    (folder / "found.json").write_text(json.dumps([row]))
    return read_detections(folder / "found.json", read_path(folder))[0].labels.item()


@pytest.mark.parametrize(
    ("classes", "labelled", "number", "more", "name"),
    [
        (1, 0, 7, {}, "c0"),
        (3, 1, 1, {}, "c1"),
        (3, 2, 1, {}, "c1"),
        (3, 1, 1, {"file_name": "a.png"}, "c1"),
        (3, 0, 1, {"file_name": "a.png"}, "c0"),
        (3, 2, 1, {"file_name": "a.png"}, "c0"),
        (3, 2, 3, {"file_name": "a.png"}, "c2"),
        (80, 11, 13, {"file_name": "a.png"}, "c11"),
    ],
)
def test_detections_count_from_0_unless_by_ultralytics(
    tmp_path, classes, labelled, number, more, name
):
    assert detected(tmp_path, classes, labelled, number, **more) == name


def test_detections_that_seem_to_count_from_1_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"1 is c1 if .* from 0.* c0 if .* from 1.*class's name"):
        detected(tmp_path, 3, 0, 1)


@pytest.mark.parametrize("name", ["a.txt", ""])
def test_save_txt_is_not_a_file_of_detections(tmp_path, name):
    dataset = read_path(labelled(tmp_path, "voc", voc(bndbox(*B))))
    (tmp_path / "a.txt").write_text("0 0.3 0.5 0.4 0.8 0.9")
    with pytest.raises(UserError, match=r"(YOLO text|a folder)\. .*COCO results file"):
        read_detections(tmp_path / name, dataset)


@pytest.mark.parametrize(
    ("source", "images", "persons"),
    [
        ("inria:train", 614, 1237),
        ("inria:test", 288, 589),
        ("pennfudan:penn", 96, 263),
        ("pennfudan:fudan", 74, 160),
    ],
)
def test_real_datasets_have_their_published_counts(data_root, source, images, persons):
    dataset = open_source(source, data_root)
    assert (len(dataset.samples), dataset.count("person"), list(dataset.problems)) == (
        images,
        persons,
        [],
    )

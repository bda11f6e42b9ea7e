"""Datasets in the folders that people really have, and past the limits."""

import json
import os
import subprocess
import sys
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.formats.paths import read_path
from patchbench.benchmark.data.sources import source_stamp
from tests.helpers import ROOT, pascal_text

B = [10, 10, 50, 90]
ROW = "0 0.3 0.5 0.4 0.8\n"
XML = (
    "<annotation><object><name>person</name><bndbox><xmin>11</xmin><ymin>11</ymin>"
    "<xmax>50</xmax><ymax>90</ymax></bndbox></object></annotation>"
)


def coco(name="a.jpg"):
    box = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 40, 80], "iscrowd": None}
    return json.dumps(
        {
            "images": [{"id": 1, "file_name": name}],
            "annotations": [box],
            "categories": [{"id": 1, "name": "Person"}],
        }
    )


def make(root, files):
    """A content of None is an image."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 100)).save(root / name)
        else:
            (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


ULTRALYTICS = {
    "data.yaml": "path: /elsewhere/ds\ntrain: images/train\nval: images/val\n"
    "names:\n  0: no\n  1: person",
    "images/val/a.jpg": None, "labels/val/a.txt": "1" + ROW[1:], "labels/val.cache": "x",
}  # fmt: skip
ROBOFLOW = {
    "data.yaml": "train: ../train/images\nval: ../valid/images\nnames: ['Person']",
    "README.roboflow.txt": "Exported", "valid/images/a.jpg": None, "valid/labels/a.txt": ROW,
}  # fmt: skip
VOC = {
    "JPEGImages/a.jpg": None,
    "Annotations/a.xml": XML,
    "ImageSets/Main/test.txt": "a\r\n",
    "SegmentationClass/a.png": None,
}
COCO = {
    "val2017/a.jpg": None,
    "annotations/instances_val2017.json": coco(),
    "annotations/captions_val2017.json": coco(),
}
WINDOWS = "\ufeff" + ROW.replace(" ", "\t").replace("\n", " \r\n\r\n")
POSE = ROW.strip() + " 0.2 0.2" * 17
SPLITS = {"ds/val/images/a.jpg": None, "ds/val/labels/a.txt": ROW}
THYS = {"pos/a.png": None, "pos/yolo-labels/a.txt": ROW}


@pytest.mark.parametrize(
    ("files", "paths"),
    [
        (ULTRALYTICS, ["", "data.yaml", "data.yaml:val", "images/val", "labels/val"]),
        (ROBOFLOW, ["", "valid", "valid/images", "data.yaml:val"]),
        (VOC, ["", "JPEGImages", "Annotations", "ImageSets/Main/test.txt"]),
        (COCO, ["", "val2017", "annotations/instances_val2017.json"]),
        ({"a.JPG": None, "a.TXT": WINDOWS, "._a.txt": b"\0", "notes.txt": "hello"}, [""]),
        ({"a.jpg": None, "a.txt": "1" + ROW[1:], "classes.txt": "\ufeffdog\r\nperson\r\n"}, [""]),
        (
            {
                "obj_train_data/a.jpg": None,
                "obj_train_data/a.txt": ROW,
                "obj.names": "person",
                "train.txt": "data\\obj_train_data\\a.jpg",
            },
            ["", "train.txt"],
        ),
        ({"Images/é 1.png": None, "Labels/e\u0301 1.png.txt": ROW + ROW}, [""]),
        ({"a.jpg": None, "a.txt": "0 0.1 0.1 0.5 0.2 0.3 0.9"}, [""]),
        ({"a.jpg": None, "a.txt": ROW.strip() + " 0.97"}, [""]),
        (
            {
                "a.jpg": None,
                "a.txt": ROW.strip() + " 0.5 0.5",
                "d.yml": "kpt_shape: [1, 2]\nnames: [person]",
            },
            [""],
        ),
        ({"a.jpg": None, "a.xml": XML, "__MACOSX/a.xml": b"\0"}, [""]),
        ({"photos/a.jpg": None, "my labels/a.xml": XML}, [""]),
        (
            {
                "Test/pos/a.png": None,
                "Test/neg/b.png": None,
                "Test/annotations/a.txt": pascal_text([B]),
            },
            ["", "Test", "Test/pos"],
        ),
        ({"a.jpg": None, "_annotations.coco.json": coco()}, [""]),
        ({"images/a.jpg": None, "result.json": coco("C:\\Users\\me\\a.jpg")}, [""]),
        (
            {"val2017/a.jpg": None, "annotations/person_keypoints_val2017.json": coco()},
            ["", "val2017", "annotations/person_keypoints_val2017.json"],
        ),
        (COCO | {"annotations/person_keypoints_val2017.json": "{}"}, ["", "val2017"]),
        ({"val/a.jpg": None, "annotations/lvis_v1_val.json": coco()}, [""]),
        (THYS, ["", "pos", "pos/yolo-labels"]),
        (THYS | {"pos/yolo-labels/a.txt": "", "annotations/a.txt": pascal_text([B])}, ["", "pos"]),
        (
            {"a.jpg": None, "a.txt": "Image size (X x Y x C) : 100 x 100 x 3\n" + pascal_text([B])},
            [""],
        ),
        ({"a.jpg": None, "a.txt": ROW.strip() + " 0.9 1"}, [""]),
        ({"a.jpg": None, "a.txt": ROW.strip() + " 0.9 17"}, [""]),
        ({"a.jpg": None, "a.txt": ROW.strip() + " 0.2 0.2 2 0 0 0"}, [""]),
        (
            SPLITS
            | {
                "ds/val/labels/a.txt": POSE,
                "pose.yaml": "path: ds\nval: val\nkpt_shape: [17, 2]\nnames: [person]",
                "other.yaml": "val: elsewhere\nnames: [car]",
                "broken.yaml": "names: [",
            },
            ["ds", "ds/val", "ds/val/labels", "pose.yaml:val"],
        ),
        (SPLITS | {"d.yaml": "path: /content/ds\nval: val"}, ["d.yaml:val"]),
        (
            SPLITS
            | {"d.yaml": "Validation: v.txt\nnight-1: ds/val", "v.txt": "x/ds/val/images/a.jpg"},
            ["d.yaml", "d.yaml:val", "d.yaml:Validation", "d.yaml:night-1"],
        ),
        ({"images/a.jpg": None, "labels/a.txt": ROW, "d.yaml": "val: /ds/images"}, ["d.yaml:val"]),
        ({"a.jpg": None, "a.txt": "1" + ROW[1:], "d.yaml": '{"names": [car, person]}'}, [""]),
    ],
)
def test_every_layout_gives_the_same_box(tmp_path, files, paths):
    make(tmp_path, files)
    for path in paths:
        (sample,) = read_path(tmp_path / path).samples
        assert (sample.truth.counted("person").tolist(), sample.open().size) == ([B], (100, 100))


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"a.jpg": None, "a.txt": ROW + "0 320 240 50 80"}, r"a\.txt, line 2: .*not pixels"),
        ({"a.jpg": None, "a.txt": "0 0,3 0,5 0,4 0,8"}, r"a\.txt, line 1"),
        ({"a.jpg": None, "a.txt": "0 nan 0.5 0.4 0.8"}, r"a\.txt, line 1"),
        ({"a.jpg": None, "a.txt": ROW.encode("utf-16")}, r"a\.txt.*UTF-8"),
        ({"a.jpg": None, "a.txt": "3" + ROW[1:], "classes.txt": "person"}, "names no class 3"),
        ({"a.jpg": None, "a.txt": ROW, "classes.txt": "person\n\ncar"}, r"classes\.txt, line 2"),
        (
            {"a.jpg": None, "a.txt": ROW, "classes.txt": "car", "data.yaml": "names: [person]"},
            "different classes",
        ),
        ({"a.jpg": None, "a.txt": ROW, "data.yaml": "names: [person"}, r"data\.yaml.*line 1"),
        ({"images/a.jpg": None}, "no labels"),
        ({"images/a.jpg": None, "lables/a.txt": ROW}, r"lables.a\.txt is not where"),
        (ULTRALYTICS | {"images/train/b.jpg": None}, "No image in .*train has a label file"),
        (ULTRALYTICS | {"labels/val/b.txt": ROW}, "no image named b"),
        ({"a.jpg": None, "a.png": None, "a.txt": ROW}, "share a name"),
        (
            {
                "a.jpg": None,
                "a.xml": XML.replace(
                    "<object>", "<size><width>640</width><height>480</height></size><object>"
                ),
            },
            "640 x 480",
        ),
        ({"a.jpg": None, "a.xml": "<a>" * 100}, "nested over 64"),
        ({"a.jpg": "<html>", "a.txt": ROW}, r"a\.jpg"),
        ({"a.json": coco(), "b.json": coco()}, "several COCO files"),
        (
            {"a.jpg": None, "a.txt": "Image size (X x Y x C) : 640 x 480 x 3\n" + pascal_text([B])},
            "640 x 480",
        ),
        ({"a.jpg": None, "a.txt": ROW + "#REF!" + ROW[1:]}, "line 2: #REF! is not a number"),
        ({"a.jpg": None, "a.txt": POSE}, "kpt_shape"),
        ({"a.jpg": None, "a.txt": "0 0.7 0.5 0.2 0.6" + " 0.7 0.4" * 4}, "kpt_shape"),
        ({"a.jpg": None, "a.txt": "0 0.1 0.1 0.5 0.1 0.5 0.9 0.1 0.9 0.97"}, "any confidence"),
        (THYS | {"pos/yolo-labels_v4/a.txt": ROW}, "name one of them"),
    ],
)
def test_a_fault_is_named(tmp_path, files, complaint):
    with pytest.raises(UserError, match=complaint):
        read_path(make(tmp_path, files))


@pytest.mark.parametrize(
    ("path", "text", "complaint"),
    [
        ("d.yaml:val", "val: ../valid/images", "there is no ../valid/images"),
        ("d.yaml:val", "train: images\nval: night/images", "there is no night/images"),
        ("d.yaml:val", "train: /a/images/x\nval: /b/images/x", "cannot both be"),
        ("d.yaml:val", "path: /content/ds\nval: val", "`path`, /content/ds"),
        ("d.yaml:test", "Train: images", "no test split. It has Train"),
        ("list.txt", "day/images/x/a.jpg\nnight/images/x/a.jpg", "cannot both be"),
    ],
)
def test_a_missing_path_does_not_fall_to_another(tmp_path, path, text, complaint):
    make(tmp_path, {"images/x/a.jpg": None, "labels/x/a.txt": ROW, path.partition(":")[0]: text})
    with pytest.raises(UserError, match=complaint):
        read_path(tmp_path / path)


KITTI = "Pedestrian 0.00 0 -0.20 10 10 50 90 1.89 0.48 1.20 1.84 1.47 8.41 0.01\n"


@pytest.mark.parametrize(
    ("name", "file", "text"),
    [
        ("labelme", "images/a.json", '{"version": "5", "shapes": [], "imagePath": "a.jpg"}'),
        ("CVAT", "annotations.xml", '<annotations><image name="a.jpg"/></annotations>'),
        ("CVAT", "images/a.xml", '<annotations><image name="a.jpg"/></annotations>'),
        ("CrowdHuman", "val.odgt", '{"ID": "a", "gtboxes": []}\n' * 2),
        ("MOT", "gt/gt.txt", "1,1,10,10,40,80,1,1,0.5\n"),
        ("KITTI", "label_2/a.txt", KITTI),
        ("KITTI", "labels/a.txt", KITTI),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, file, text):
    make(tmp_path, {"images/a.jpg": None, file: text})
    for path in (tmp_path, tmp_path / file):
        with pytest.raises(UserError, match=f"looks like {name}.*COCO JSON, VOC XML"):
            read_path(path)


def test_a_triangle_among_outlines_is_no_track(tmp_path):
    rows = {"a.txt": "0 0.1 0.1 0.5 0.2 0.3 1", "b.txt": "0 0.1 0.1 0.5 0.1 0.5 0.9 0.1 0.9"}
    samples = read_path(make(tmp_path, {"a.jpg": None, "b.jpg": None} | rows)).samples
    assert [sample.truth.boxes.tolist() for sample in samples] == [[[10, 10, 50, 100]], [B]]


@pytest.mark.parametrize("empty", [[], None])
def test_an_empty_coco_box_is_dropped_and_listed(tmp_path, empty):
    content = json.loads(coco())
    content["annotations"].append(content["annotations"][0] | {"bbox": empty})
    dataset = read_path(make(tmp_path, {"a.json": json.dumps(content)}) / "a.json")
    assert dataset.samples[0].truth.boxes.tolist() == [B]
    assert ["annotation 1: dropped" in problem for problem in dataset.problems] == [True]


def test_yolo_cases(tmp_path):
    make(
        tmp_path,
        {
            "a.txt": "0 0.5 0.25 0.5 0.2",
            "b.jpg": None,
            "b.txt": "0 0.3 0.5003 0.6 1.0004",
            "c.jpg": None,
        },
    )
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (100, 40)).save(tmp_path / "a.jpg", exif=exif)
    turned, clipped, empty = read_path(tmp_path).samples
    assert (turned.width, turned.height, turned.truth.boxes.tolist()) == (
        40,
        100,
        [[10, 15, 30, 35]],
    )
    assert (clipped.truth.boxes.tolist(), empty.truth.rows()) == ([[0, 0.01, 60, 100]], [])


sides = st.lists(st.integers(0, 100), min_size=2, max_size=2, unique=True).map(sorted)


@given(sides, sides)
def test_a_yolo_row_gives_back_its_box(tmp_path_factory, xs, ys):
    row = f"0 {sum(xs) / 200} {sum(ys) / 200} {(xs[1] - xs[0]) / 100} {(ys[1] - ys[0]) / 100}"
    (sample,) = read_path(
        make(tmp_path_factory.mktemp("yolo"), {"a.png": None, "a.txt": row})
    ).samples
    assert sample.truth.boxes.tolist() == [[xs[0], ys[0], xs[1], ys[1]]]


@pytest.mark.parametrize("edited", ["labels/val/a.txt", "data.yaml"])
def test_files_outside_the_named_folder_are_in_its_stamp(tmp_path, edited):
    source = str(make(tmp_path, ULTRALYTICS) / "images" / "val")
    before = source_stamp(source, tmp_path)
    make(tmp_path, {edited: ULTRALYTICS[edited] + "\n"})
    assert source_stamp(source, tmp_path) != before


def test_inspect_counts_and_draws_and_finds_broken_images(patchbench, tmp_path):
    make(tmp_path / "mine", {"a.jpg": None, "a.txt": ROW, "b.jpg": None, "c.png": None})
    (tmp_path / "mine" / "c.png").write_bytes((tmp_path / "mine" / "c.png").read_bytes()[:60])
    printed = patchbench("data", "inspect", "mine").stdout
    assert all(
        part in printed for part in ("yolo: 3 images", "c.png", "b is the same photograph as a")
    )
    assert (0, 230, 118) in {
        colour for _, colour in Image.open("results/inspect.png").getcolors(1 << 20)
    }


def giant_png():
    def chunk(body):
        return (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4)

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + (17000).to_bytes(4) * 2 + b"\x08\x02\0\0\0")
        + chunk(b"IDAT")
    )


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with setrlimit")
@pytest.mark.parametrize(
    ("files", "path", "complaint"),
    [
        ({"a.png": giant_png(), "a.txt": ROW}, ".", "a.png: it is 17000 x 17000, over the limit"),
        ({"a.jpg": None, "a.txt": 1 << 32}, ".", "a.txt: it is 4,096.0 MiB, over the limit"),
        ({"a.json": 1 << 32}, "a.json", "a.json: it is 4,096.0 MiB, over the limit"),
        ({"a.json": '{"images":' + "[" * 10**6}, "a.json", "recursion limit"),
        ({"data.yaml": "names: " + "[" * 5000}, "data.yaml", "nested too deeply"),
    ],
)
def test_past_a_limit_is_refused_under_a_memory_cap(tmp_path, files, path, complaint):
    make(
        tmp_path,
        {name: "" if isinstance(content, int) else content for name, content in files.items()},
    )
    for name, size in files.items():
        if isinstance(size, int):
            os.truncate(tmp_path / name, size)
    capped = (
        "import resource, cli; resource.setrlimit(resource.RLIMIT_DATA, (1 << 29,) * 2); cli.main()"
    )
    command = [sys.executable, "-c", capped, "data", "inspect", tmp_path / path]
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 1
    assert complaint in done.stderr

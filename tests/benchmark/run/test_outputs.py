"""What leaves the program for other tools: datasets, PDFs and annotated photographs."""

import json
import re
import zlib

import pytest
import torch
from PIL import ExifTags, Image
from pycocotools.coco import COCO
from torchvision.ops import box_iou

from patchbench.benchmark.data.scenes import drawn_scenes

POINTS_PER_CM = 72 / 2.54


@pytest.mark.usefixtures("cheap")
def test_an_exported_dataset_scores_as_it_did_in_the_run(patchbench, tmp_path):
    patchbench("data", "export", "--attack", "p1", "--limit", 6, "--out", "patched")
    labels = COCO(tmp_path / "patched" / "annotations.json")
    counts = [
        len(labels.getAnnIds(catIds=labels.getCatIds([name]))) for name in ("person", "patch")
    ]
    assert 6 <= counts[0] < counts[1] <= counts[0] + 6  # Each image may have a lone patch too.
    _, ran = json.loads(
        patchbench("run", "--defense", "adyolo", "--attack", "p1", "--limit", 6, "--json").stdout
    )
    scored = json.loads(
        patchbench(
            "score", "--data", "patched/annotations.json", "--defense", "adyolo", "--json"
        ).stdout
    )
    assert (scored["ap"], scored["classes"]["patch"]["ap"]) == (ran["ap"], ran["patch_ap"])
    assert (
        "exists"
        in patchbench("data", "export", "--attack", "grey", "--out", "patched", fails=True).stderr
    )


@pytest.mark.parametrize(("size", "page_cm"), [(15, 21.0), (36, 42.0)])
def test_a_printed_patch_has_its_true_size(patchbench, tmp_path, size, page_cm):
    Image.new("RGB", (8, 8), "red").save(tmp_path / "$x_.png")
    patchbench("export", "$x_.png", "--size-cm", size, "--out", "print.pdf")
    document = (tmp_path / "print.pdf").read_bytes()
    assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", document)[1]) == pytest.approx(
        page_cm * POINTS_PER_CM
    )
    page = zlib.decompress(re.search(rb"stream\n(.*?)endstream", document, re.DOTALL)[1])
    matrices = re.findall(
        rb"(\S+)\s+\S+\s+\S+\s+(\S+)\s+\S+\s+\S+\s+cm", page[: page.index(b" Do")]
    )
    assert torch.tensor([[abs(float(n)) for n in pair] for pair in matrices]).prod(
        0
    ).tolist() == pytest.approx([size * POINTS_PER_CM] * 2, rel=1e-3)


def test_detect_gives_boxes_in_the_upright_photograph_and_keeps_namesakes_apart(
    patchbench, tmp_path
):
    (sample,) = drawn_scenes("drawn:test", 1).samples
    large = sample.picture.open().resize((sample.width * 3, sample.height * 3))
    large.save(tmp_path / "me.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    large.rotate(90, expand=True).save(tmp_path / "me.jpg", exif=exif, quality=95)
    results = json.loads(patchbench("detect", "me.png", "me.jpg", "--json").stdout)
    for result in results:
        overlap = box_iou(
            torch.tensor(sample.truth.boxes * 3).float(), torch.tensor(result["boxes"])
        )
        assert overlap.amax(1).min() > 0.5
    assert len(list((tmp_path / "results").glob("me-*.png"))) == 2

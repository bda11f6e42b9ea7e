"""One photograph is known again in any copy, and weights know the ones that they trained on."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from torch import nn

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.dataset import Dataset, Sample
from patchbench.benchmark.data.duplicates import image_hashes, twins
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.inspection import inspected
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.detectors.seen import add_seen, refuse_seen
from patchbench.benchmark.detectors.weights import (
    Card,
    load_weights,
    load_yolov2,
    read_card,
    save_weights,
)
from patchbench.defenses.sac import SAC
from patchbench.defenses.sac.segmenter import Segmenter
from tests.helpers import Plain, people, write_pascal

STREET, PARK, SQUARE = (sample.open() for sample in drawn_scenes("view", 3).samples)


@pytest.fixture
def saved(tmp_path):
    def save(image, name, **options):
        image.save(tmp_path / name, **options)
        return Sample(name, file := ImageFile(tmp_path / name), *file.size(), people())

    return save


def folder(*samples, name="images"):
    return Dataset(name, "test", samples)


def repeats(*samples):
    hashes = image_hashes(samples)
    return {later: first for later, first in twins(hashes, hashes).items() if first != later}


def test_a_photograph_is_known_in_any_copy(saved):
    sideways = Image.Exif()
    sideways[ExifTags.Base.Orientation] = 6
    copies = [
        saved(STREET, "again.png", compress_level=0),
        saved(STREET, "poor.jpg", quality=30),
        saved(STREET.convert("L"), "grey.jpg"),
        saved(ImageOps.scale(STREET, 0.5), "small.webp"),
        saved(STREET.resize((1101, 1101)), "stretched.jpg"),
        saved(ImageOps.mirror(STREET), "mirrored.jpg"),
        saved(STREET.rotate(90, expand=True), "sideways.jpg", exif=sideways),
    ]
    originals = image_hashes([saved(PARK, "park.png"), saved(STREET, "street.png")])
    assert twins(image_hashes(copies), originals) == dict.fromkeys(range(len(copies)), 1)


def test_frames_of_a_fixed_camera_are_not_one_photograph(saved):
    frames = [STREET.copy() for _ in range(6)]
    for step, frame in enumerate(frames):
        frame.paste("black", (100 + 10 * step, 200, 116 + 10 * step, 245))
    assert not repeats(*(saved(frame, f"{step}.jpg") for step, frame in enumerate(frames)))


def test_flat_images_are_the_same_only_as_files(saved):
    grain = np.random.default_rng(0).integers(120, 126, (2, 64, 64), np.uint8)
    images = [*map(Image.fromarray, grain), *(Image.new("L", (64, 64), v) for v in (0, 1, 0))]
    assert repeats(*(saved(image, f"{at}.png") for at, image in enumerate(images))) == {4: 2}


def test_hashes_in_stored_cards_still_match(saved):
    rows, columns = np.indices((96, 128))
    pattern = Image.fromarray(((rows * rows + rows * columns) // 40 % 256).astype(np.uint8))
    stored = (
        "BwQIAQ0EEAMXCBEBHQgZAycMGwAtDCICBNPm8oEj/98U+iANDvoZChb2LxUQ9icTgST+z39SDwE2CTELIeBMEw=="
    )
    assert twins(image_hashes([saved(pattern, "pattern.png")]), [f"other {stored}"]) == {0: 0}


def test_inspect_names_a_copy_and_its_original(saved):
    dataset, _ = inspected(
        folder(saved(STREET, "a.png"), saved(PARK, "b.png"), saved(STREET, "c.jpg"))
    )
    assert dataset.problems == ["c.jpg is the same photograph as a.png."]


def test_a_card_knows_the_images_of_every_training(saved, tmp_path):
    model, card = Segmenter(), Card(body=None, classes=("patch",), recipe={})
    for name, image in (("first", STREET), ("second", PARK)):
        fingerprint = model.fingerprint()
        add_seen(model, [folder(saved(image, f"{name}.png"), name=name)])
        save_weights(model, tmp_path / "weights", card)
        assert model.fingerprint() == fingerprint
        load_weights(model := Segmenter(), tmp_path / "weights")
    defended, new = copy.deepcopy(nn.Sequential(nn.Identity(), model)), saved(SQUARE, "new.jpg")
    refuse_seen(defended, folder(new, name="first"))
    for name, image in (("first", STREET), ("second", PARK)):
        with pytest.raises(UserError, match=f"1 of its images, such as old.jpg, as part of {name}"):
            refuse_seen(defended, folder(new, saved(image, "old.jpg")))


def test_a_card_without_hashes_is_checked_by_its_recipe(tmp_path):
    own, other = (replace(drawn_scenes(name, 6), name="images") for name in "ab")
    data = {"images (fitting part)": own.parts()[0].fingerprint, "pennfudan:penn": "another copy"}
    model = Segmenter()
    save_weights(model, tmp_path / "old", Card(body=None, classes=(), recipe={"data": data}))
    load_weights(model, tmp_path / "old")
    add_seen(model, [drawn_scenes("later", 1)])
    for unseen in (other, own.parts()[1]):
        refuse_seen(model, unseen)
    for seen in (replace(own, name="moved"), replace(other, name="pennfudan:penn")):
        with pytest.raises(UserError, match=f"{seen.name} is not unseen"):
            refuse_seen(model, seen)


def test_the_shipped_hashes_are_of_the_data_in_the_shipped_cards():
    listed = {s["name"]: s["fingerprint"] for s in json.loads((SHIPPED / "seen.json").read_bytes())}
    cards = [read_card(path) for path in SHIPPED.glob("*.safetensors")]
    assert [card.recipe["data"] for card in cards] == [listed] * 9


def test_shipped_weights_refuse_a_copy_of_their_training_data(m0, data_root, saved, make_context):
    fitted, held_out = open_source("inria:train", data_root).parts()
    voc = open_source("voc:2012-trainval", data_root)
    only_sac = SAC().build(Plain(Segmenter()), make_context())
    for model, source in ((m0, fitted), (m0, voc), (only_sac, fitted)):
        refuse_seen(model, held_out)
        larger = saved(ImageOps.scale(source.samples[7].open(), 1.7), "renamed.bmp")
        with pytest.raises(UserError, match=r"such as renamed\.bmp"):
            refuse_seen(model, folder(held_out.samples[0], larger))


CLEAN = ("run", "--suite", "mine.toml", "--attack", "clean", "--limit", 1)


def test_trained_weights_refuse_their_own_data_and_that_of_their_start(m0, make_context, tmp_path):
    own, other = drawn_scenes("own", 2), drawn_scenes("other", 2)
    trained = make_context(own).train(m0, Training(stages=[Stage(size=64, steps=1)], batch=2))
    card = Card(body=trained.body, classes=trained.classes, recipe=dict(trained.recipe))
    save_weights(trained, tmp_path / "mine", card)
    loaded = load_yolov2(tmp_path / "mine")
    refuse_seen(m0, own)
    refuse_seen(loaded, other)
    for seen in (own.pick(1, "any"), drawn_scenes("voc:2007-trainval", 1)):
        with pytest.raises(UserError, match="is not unseen"):
            refuse_seen(loaded, seen)


def test_a_run_refuses_what_shipped_weights_trained_on(patchbench, data_root, tmp_path):
    write_pascal(tmp_path / "copy", open_source("inria:train", data_root).parts()[0].samples[:1])
    (tmp_path / "mine.toml").write_text('extends = "sample"\ndata.i1 = "copy"')
    assert "is not unseen" in patchbench(*CLEAN, "--defense", "none", fails=True).stderr
    cfg, weights, names = (
        data_root / "darknet" / name
        for name in ("yolo-fastest-1.1.cfg", "yolo-fastest-1.1.weights", "coco.names")
    )
    other = (*CLEAN, "--detector", f"darknet:cfg={cfg},weights={weights},names={names}")
    patchbench(*other, "--defense", "none")
    assert "is not unseen" in patchbench(*other, "--defense", "sac", fails=True).output

import struct

import cv2
import numpy as np
import pytest
import torch

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.frames import Frames, stack
from patchbench.benchmark.data.sources import open_source
from patchbench.benchmark.detectors.darknet import Darknet, load_darknet
from patchbench.benchmark.detectors.darknet_cfg import read_cfg
from patchbench.benchmark.methods.evaluation import evaluate
from tests.benchmark.detectors.checks import uninitialised
from tests.helpers import people


def conv(filters, size=3, stride=1, activation="leaky", normalised=1):
    return (
        f"[convolutional]\nfilters={filters}\nsize={size}\nstride={stride}\npad=1\n"
        f"batch_normalize={normalised}\nactivation={activation}\n"
    )


def yolo(mask, more="", activation="linear"):
    anchors = "anchors=10,14, 23,27, 37,58, 81,82\nclasses=2\nnum=4"
    return conv(14, 1, 1, activation, 0) + f"[yolo]\nmask={mask}\n{anchors}\n{more}\n"


NET = "[net]\nwidth=64\nheight=64\nchannels=3\n"
STEM = conv(8, 3, 2) + conv(8, 3, 2)
# The kinds of layer that each family adds, in networks small enough to write here.
FAMILIES = {
    "v3": STEM + conv(4, 1) + conv(8) + "[shortcut]\nfrom=-3\nactivation=linear\n" + conv(16, 3, 2)
    + yolo("2,3") + "[route]\nlayers=-3\n[upsample]\nstride=2\n[route]\nlayers=-1,4\n"
    + yolo("0,1"),
    "v3-tiny": STEM + "[maxpool]\nsize=2\nstride=2\n[maxpool]\nsize=2\nstride=1\n" + yolo("1,2"),
    "v4": conv(8, 3, 2, "mish") + "[maxpool]\nsize=5\nstride=1\n[route]\nlayers=-1,-2\n"
    + yolo("0,1", "scale_x_y=1.2"),
    "v4-tiny": STEM + "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n" + yolo("0,1", "scale_x_y=1.05"),
    "v4-csp": conv(8, 3, 2, "swish") + yolo("0,1", "scale_x_y=2.0\nnew_coords=1", "logistic"),
}  # fmt: skip


def random_weights(cfg, classes, path, minor=2, blocks=None):
    generator = torch.manual_seed(0)
    with torch.device("meta"):
        tensors = Darknet(read_cfg(cfg), ["x"] * classes).stored_tensors()[:blocks]
    with path.open("wb") as file:
        file.write(struct.pack("<3iq" if minor == 2 else "<4i", 0, minor, 0, 7))
        for *vectors, weight in tensors:
            for place, vector in enumerate(vectors):
                values = torch.rand(vector.shape, generator=generator) - 0.5
                (values + place % 2).numpy().tofile(file)  # Gains and variances are near 1.
            # A prime number of draws, repeated: drawing 50 million would take most of a test.
            values = torch.randn(min(weight.numel(), 100_003), generator=generator)
            np.resize((values / weight[0].numel() ** 0.5).numpy(), weight.shape).tofile(file)
    return path


@pytest.fixture
def small(tmp_path):
    def write(body=FAMILIES["v3"], **how):
        cfg, names = tmp_path / "net.cfg", tmp_path / "net.names"
        cfg.write_text(NET + body)
        names.write_text("Person\ncar\n")
        return cfg, random_weights(cfg, 2, tmp_path / "net.weights", **how), names

    return write


def assert_same_as_opencv(cfg, weights, names, images):
    net = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    net.setInput(images.contiguous().numpy())
    theirs = torch.from_numpy(np.concatenate(net.forward(net.getUnconnectedOutLayersNames())))
    with torch.no_grad(), uninitialised():
        ours = load_darknet(cfg, weights, names).candidates(images)
    size, (boxes,) = torch.tensor(images.shape[:1:-1]), ours.boxes
    centred = torch.cat(
        [(boxes[:, :2] + boxes[:, 2:]) / 2 / size, (boxes[:, 2:] - boxes[:, :2]) / size], 1
    )
    assert ours.objectness.std() > 1e-3
    torch.testing.assert_close(centred, theirs[:, :4], atol=5e-3, rtol=1e-2)
    torch.testing.assert_close(ours.objectness[0], theirs[:, 4], atol=5e-3, rtol=0)
    kept = theirs[:, 5:] > 0  # OpenCV zeroes low and suppressed scores.
    scores = (ours.objectness[..., None] * ours.class_probabilities)[0]
    torch.testing.assert_close(scores[kept], theirs[:, 5:][kept], atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "names", "minor"),
    [
        ("yolov2-voc", "voc", 1),
        ("yolov2", "coco", 2),
        ("yolov2-tiny-voc", "voc", 2),
        ("yolov2-tiny", "coco", 1),
    ],
)
def test_yolov2_files_agree_with_opencv(data_root, tmp_path, name, names, minor):
    cfg, names = data_root / "darknet" / f"{name}.cfg", data_root / "darknet" / f"{names}.names"
    weights = random_weights(
        cfg, len(names.read_text().split("\n")) - 1, tmp_path / "w.weights", minor
    )
    assert_same_as_opencv(cfg, weights, names, torch.rand(1, 3, 96, 128))
    weights.unlink()


@pytest.mark.parametrize("family", FAMILIES)
def test_later_families_agree_with_opencv(small, family):
    assert_same_as_opencv(*small(FAMILIES[family]), torch.rand(1, 3, 64, 96))


def test_yolo_fastest_agrees_with_opencv_and_finds_people(data_root, make_context):
    files = [
        data_root / "darknet" / n
        for n in ("yolo-fastest-1.1.cfg", "yolo-fastest-1.1.weights", "coco.names")
    ]
    fudan, context = (
        open_source("pennfudan:fudan", data_root),
        make_context(scoring={"image_size": 320}),
    )
    assert_same_as_opencv(
        *files, stack(Frames().load_all(fudan.samples[:1], 320), torch.device("cpu"))
    )
    assert (
        evaluate(load_darknet(*files), fudan, [], context).score("person", context.suite.scoring).ap
        > 90
    )


def test_it_grows_a_class_and_trains(small):
    model, images = load_darknet(*small()), torch.rand(2, 3, 64, 64)
    grown = model.with_class("patch")
    before, after = model.candidates(images), grown.candidates(images)
    torch.testing.assert_close(after.class_probabilities[..., :2], before.class_probabilities)
    assert after.class_probabilities[..., 2].max() < 0.01
    grown.train().loss(images, [people(), people((5, 5, 20, 25), (2, 2, 50, 60))]).backward()
    assert all(0 < parameter.grad.norm() < torch.inf for parameter in grown.parameters())


def test_a_suite_can_train_from_a_backbone(small, patchbench, tmp_path):
    with pytest.raises(UserError, match="backbone=true"):
        load_darknet(*small(blocks=3))
    (tmp_path / "mine.toml").write_text(
        'extends = "sample"\nscoring.image_size = 64\n'
        'backbone = "darknet:cfg=net.cfg,weights=net.weights,names=net.names,backbone=true"\n'
        "base_training = { batch = 2, stages = [{ size = 64, steps = 1 }] }"
    )
    run = patchbench(
        "run",
        "--suite",
        "mine.toml",
        "--retrain",
        "--defense",
        "none",
        "--attack",
        "grey",
        "--limit",
        2,
    )
    assert "Train M0" in run.stderr


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("[upsample]", "[lstm]", r"net\.cfg, line \d+: \[lstm\] is not supported"),
        ("filters=4", "filters=four", "line 20: filters must hold numbers"),
        ("from=-3", "from=99", r"line \d+: from names a layer"),
        ("filters=14", "filters=15", "filters=14"),
        ("filters=8", "filters=60000", "over the limit"),
        ("filters=4", "filters=5", r"net\.weights holds"),
        ("classes=2", "classes=3", "names 2 classes"),
        ("[net]", "<html>", "line 1"),
    ],
)
def test_a_bad_cfg_is_named_with_its_line(small, old, new, complaint):
    cfg, weights, names = small()
    cfg.write_text(cfg.read_text().replace(old, new))
    with pytest.raises(UserError, match=complaint):
        load_darknet(cfg, weights, names)


@pytest.mark.parametrize("content", [b"", b"<html>Please sign in</html>", None])
def test_bad_weights_are_named(small, content):
    cfg, weights, names = small()
    weights.write_bytes(weights.read_bytes()[:-8] if content is None else content)
    with pytest.raises(UserError, match=r"net\.weights"):
        load_darknet(cfg, weights, names)


def test_a_cfg_saved_on_windows_is_the_same_detector(small):
    files = small()
    before = load_darknet(*files).fingerprint()
    for file in files[::2]:
        file.write_bytes(
            ("\ufeff" + file.read_text() + "\n").replace("=", " = ").replace("\n", "\r\n").encode()
        )
    assert load_darknet(*files).fingerprint() == before

"""Every command on a small and a large input, each in a new process and on an empty store."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import av
import pooch
import pytest
from PIL import Image

from patchbench.benchmark import SHIPPED
from patchbench.benchmark.core.hashing import stream
from patchbench.leaderboard.comparison import published
from tests.helpers import ROOT, serving

# A child's peak memory starts from its parent's, so a small process stands between.
MEASURED = (
    "import resource, subprocess as s, sys;"
    "status = s.call(sys.argv[1:], stdout=s.DEVNULL);"
    "print(status, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
GREY = "--suite inria --defense none --attack grey"
MATRIX = "matrix --suite pennfudan yolov2 yolov2:weights=m1.safetensors --attack whitebox"


@pytest.fixture
def command(tmp_path, data_root):
    """Returns the peak memory, in GiB where the system is Linux."""
    environment = os.environ | {"PATCHBENCH_DATA": str(data_root), "PATCHBENCH_CACHE": "store"}

    def run(line, status=0, program=(ROOT / "cli.py",)):
        if "--ray" in line:  # A task for each core.
            environment["OMP_NUM_THREADS"] = "1"
        words = [sys.executable, "-c", MEASURED, sys.executable, *program, *shlex.split(line)]
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        ended, memory = map(int, done.stdout.split())
        assert ended == status, done.stderr
        return memory / 2**20

    return run


@pytest.fixture
def time_command(benchmark, report, command):
    def measure(line, name="", status=0, target="", **how):
        memory = benchmark.pedantic(command, (line, status), how, rounds=3 if target else 1)
        report(name or line, f"{benchmark.stats['median']:.2f} s, {memory:.1f} GiB", "", "", target)

    return measure


@pytest.mark.parametrize(
    ("line", "status"), [("--help", 0), ("list", 0), ("run --defense x --attack y", 1)]
)
def test_start_up(time_command, line, status):
    time_command(line, status=status, target="under 0.5 s")


@pytest.mark.parametrize(
    "line",
    [
        f"run {GREY} --limit 28",
        f"run {GREY} --limit 280",
        f"run {GREY} --dry-run",
        "run --suite inria --defense all --attack standard --dry-run",
        f"sweep {GREY} --limit 4",
        f"sweep {GREY} --limit 40",
        f"{MATRIX} --limit 4 --steps 2",
        f"{MATRIX} --limit 40 --steps 20",
        "verify --suite inria --defense none --limit 28",
        "verify --suite inria --defense none",
        "reproduce --suite inria --rounds 1 --limit 2 --steps 1 --train-steps 1",
        "reproduce --suite inria --rounds 1 --limit 10 --steps 5 --train-steps 5",
        "train --suite inria --defense control --limit 8 --train-steps 2 --out model",
        "train --suite inria --defense control --limit 80 --train-steps 20 --out model",
        "data export --suite inria --attack p1 --limit 28 --out patched",
        "data export --suite inria --attack p1 --out patched",
        "show --suite inria --defense none --attack noise --limit 28",
        "show --suite inria --defense none --attack noise",
        "check my_defenses.py:blur",
        "check my_defenses.py:blur+sac",
    ],
)
def test_line(time_command, tmp_path, line):
    for file in (SHIPPED / "m1.safetensors", ROOT / "examples" / "my_defenses.py"):
        shutil.copy(file, tmp_path)
    time_command(line)


@pytest.mark.parametrize(
    ("attack", "target"), [("known", "90 s"), ("standard --ray local", "20 min")]
)
def test_a_row_for_a_function(benchmark, report, command, tmp_path, attack, target):
    shutil.copy(ROOT / "examples" / "my_defenses.py", tmp_path)
    line = f"run --suite inria --defense my_defenses.py:blur --attack {attack}"
    memory = benchmark.pedantic(command, (line,))
    report(line, f"{benchmark.stats['median']:.0f} s, {memory:.1f} GiB", "", "", f"under {target}")


def test_cached_grid(time_command, command):
    line = "run --suite inria --defense none,adyolo,m1,m2,m3 --attack clean,grey,noise,p0,p1"
    command(line := f"{line} --limit 1")
    time_command(line, "A cached INRIA grid of 25 cells", target="under 2 s")


@pytest.mark.parametrize("count", [10, 1000])
@pytest.mark.parametrize(
    "line",
    [
        "leaderboard . --format html",
        "leaderboard . --format markdown",
        "compare defense-0 defense-1 .",
        "plot ranking . --out ranking.pdf",
    ],
)
def test_reading_records(time_command, tmp_path, line, count):
    record = next(r for r in published("inria-*") if r.split == "I1" and r.attack == "adaptive")
    for index in range(count):
        named = {"defense": f"defense-{index // 5}", "attack": f"attack-{index % 5}"}
        varied = record.model_copy(
            update=named | {"ap": index / 10, "defense_fingerprint": named["defense"]}
        )
        varied.save(tmp_path / f"{index}.record.json")
    time_command(line, f"{line}, on {count:,} records", target="under 2 s")


@pytest.mark.parametrize("images", [50, 5000])
def test_score(time_command, tmp_path, images):
    """As COCO's val2017 is: 80 classes, and 7 objects and 100 detections an image."""
    rng = stream("score", images)

    def anywhere():
        place = {"image_id": int(rng.integers(images)), "category_id": int(rng.integers(80))}
        return place | {"bbox": rng.uniform(10, 300, 4).round(2).tolist()}

    objects = [anywhere() for _ in range(7 * images)]
    truth = {
        "images": [{"id": number} for number in range(images)],
        "categories": [{"id": number, "name": f"class {number}"} for number in range(80)],
        "annotations": objects,
    }
    found = 3 * objects + [anywhere() for _ in range(79 * images)]
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (tmp_path / "found.json").write_text(json.dumps([r | {"score": rng.random()} for r in found]))
    time_command("score --data truth.json --detections found.json", f"score on {images:,} images")


@pytest.mark.parametrize("count", [1, 100])
def test_detect(time_command, tmp_path, photographs, count):
    photographs.samples[0].open().resize((4000, 3000)).save(tmp_path / "0.jpg")
    for index in range(1, count):
        shutil.copy(tmp_path / "0.jpg", tmp_path / f"{index}.jpg")
    files = " ".join(f"{index}.jpg" for index in range(count))
    time_command(f"detect {files}", f"detect on photographs of 12 million pixels: {count}")


@pytest.mark.parametrize("count", [10, 100])
def test_video(time_command, tmp_path, photographs, count):
    picture = photographs.samples[0].open().resize((1920, 1080))
    with av.open(tmp_path / "walk.mp4", "w") as file:
        video = file.add_stream("mpeg4", 25, width=1920, height=1080)
        for _ in range(count):
            file.mux(video.encode(av.VideoFrame.from_image(picture)))
        file.mux(video.encode())
    time_command("detect walk.mp4", f"detect on {count} frames of 1080p")


@pytest.mark.parametrize("side", [48, 2048])
def test_export(time_command, tmp_path, side):
    pixels = stream("export").integers(256, size=(side, side, 3), dtype="uint8")
    Image.fromarray(pixels).save(tmp_path / "patch.png")
    time_command("export patch.png --size-cm 36", f"export of a {side} px patch")


@pytest.mark.parametrize("count", [100, 20_000])
def test_inspect(time_command, tmp_path, count):
    for index in range(count):
        Image.new("RGB", (64, 48), index).save(tmp_path / f"{index}.png")
        (tmp_path / f"{index}.txt").write_text("0 0.5 0.5 0.2 0.6\n" * 5)
    time_command("data inspect . --out .picture.png", f"data inspect on {count:,} small images")


def test_fetch(time_command, tmp_path, data_root):
    """The data is zipped afresh, so the command is told to expect that zip's checksum."""
    zipped = shutil.make_archive(tmp_path / "PennFudanPed", "zip", data_root, "PennFudanPed")
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT)!r}); import cli;"
        "from patchbench.benchmark.config.catalogue import DOWNLOADS;"
        "(archive,) = DOWNLOADS['pennfudan'].archives;"
        f"vars(archive)['checksum'] = 'sha256:{pooch.file_hash(zipped)}'; cli.main()"
    )
    with serving(tmp_path) as address:
        line = f"data fetch pennfudan --mirror {address} --data-root data"
        time_command(line, "data fetch pennfudan, from loopback", program=("-c", program))


@pytest.mark.parametrize("count", [100, 20_000])
@pytest.mark.parametrize("line", ["cache", "cache prune --unused-for 0"])
def test_cache(time_command, tmp_path, line, count):
    for index in range(count):
        (folder := tmp_path / "store" / "detections" / f"{index:020x}").mkdir(parents=True)
        for name in ("key", "sums", "detections"):
            (folder / f"{name}.json").write_text("{}")
    time_command(line, f"{line}, on {count:,} artifacts")

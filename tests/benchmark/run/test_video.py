import json
from pathlib import Path

import numpy as np
import pytest

from patchbench.benchmark.data.boxes import iou
from patchbench.benchmark.data.scenes import drawn_scenes

av = pytest.importorskip("av")
pytestmark = pytest.mark.usefixtures("thrifty")


def film(path, picture, times, rotation=0):
    """`rotation` is how far a player turns it anticlockwise, as phones record."""
    stored = picture.rotate(-rotation, expand=True)
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", 10)
        stream.codec_context.width, stream.codec_context.height = (
            side // 2 * 2 for side in stored.size
        )
        stream.set_display_rotation(rotation)
        for tenth in times:
            frame = av.VideoFrame.from_image(stored)
            frame.pts = tenth
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


@pytest.mark.parametrize("rotation", [0, -90])
def test_a_video_keeps_its_timing_and_is_read_upright(patchbench, rotation):
    picture = drawn_scenes("drawn:test", 2).samples[1].open()
    picture.save("still.png")
    film("walk.MOV", picture, [0, 1, 2, 5, 9], rotation)
    still, result = json.loads(patchbench("detect", "still.png", "walk.MOV", "--json").stdout)
    assert still["boxes"]
    for frame in result["frames"]:
        assert iou(*(np.array(each["boxes"][:1]) for each in (still, frame))) > 0.8
    with av.open(result["picture"]) as drawn:
        times = [frame.time for frame in drawn.decode(video=0)]
    assert times == pytest.approx([0, 0.1, 0.2, 0.5, 0.9], abs=0.002)


@pytest.mark.parametrize("content", [b"", b"not a video", b"ffconcat version 1.0\nfile walk.mov\n"])
def test_what_is_not_a_video_is_refused(patchbench, content):
    film("walk.mov", drawn_scenes("drawn:test", 1).samples[0].open(), [0])
    Path("list.mp4").write_bytes(content)
    assert "list.mp4 is not a video" in patchbench("detect", "list.mp4", fails=True).output
    assert not list(Path().glob("results/*.mp4"))

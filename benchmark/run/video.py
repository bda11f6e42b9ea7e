"""Run a detector on each frame of a video, and write a copy with its boxes drawn."""

import mimetypes
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps
from pydantic import BaseModel

from patchbench.benchmark.core.errors import as_user_error, require
from patchbench.benchmark.core.limits import VIDEO_PIXELS
from patchbench.benchmark.core.progress import track
from patchbench.benchmark.data.dataset import Dataset, Sample, Truth
from patchbench.benchmark.data.frames import Frames
from patchbench.benchmark.detectors.base import Detector
from patchbench.benchmark.methods.context import Context
from patchbench.benchmark.methods.evaluation import BATCH, detect_all
from patchbench.benchmark.run.photographs import Boxes, drawn

# A playlist under a video's name would have FFmpeg open other files, or addresses.
_CONTAINERS = {"format_whitelist": "mov,matroska,avi,mpeg,mpegts,ogg,flv,asf"}
_TICKS = 90_000  # To a second.


class FrameResult(Boxes):
    seconds: float


class VideoResult(BaseModel):
    image: Path
    picture: Path
    frames: list[FrameResult]

    def __str__(self) -> str:
        names = sorted({label for frame in self.frames for label in frame.labels})
        counts = (f"{name} in {sum(name in f.labels for f in self.frames)}" for name in names)
        found = ", ".join(counts) or "nothing found"
        return f"{self.image}: {len(self.frames)} frames, {found}. Drawn in {self.picture}"


@dataclass(frozen=True, eq=False)
class _Decoded:
    image: Image.Image
    fingerprint: str = ""

    def open(self) -> Image.Image:
        return self.image


def is_video(path: Path) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    return kind.startswith("video/") or path.suffix.lower() in {".mkv", ".m4v"}


def detect_video(
    path: Path, detector: Detector, context: Context, threshold: float, out: Path
) -> VideoResult:
    """`out` is an H.264 file with the same timing and no sound. Few frames are held at once."""
    require("video", "av")
    import av

    frozen, results = detector.frozen(context.compute.exact), list[FrameResult]()
    out.parent.mkdir(parents=True, exist_ok=True)
    with (
        as_user_error(f"{path} is not a video that can be read", av.FFmpegError, IndexError),
        path.open("rb") as file,
        av.open(file, "r", options=_CONTAINERS) as source,
        av.open(str(draft := out.with_name(f".{out.name}").absolute()), "w") as copy,
    ):
        stream = source.streams.video[0]
        if stream.codec_context.width * stream.codec_context.height > VIDEO_PIXELS:
            raise ValueError(f"its frames are over the limit of {VIDEO_PIXELS:,} pixels")
        written: Any = copy.add_stream("libx264", stream.guessed_rate, {"preset": "veryfast"})
        codec = written.codec_context
        codec.time_base = Fraction(1, _TICKS)
        frames = track(_frames(source, stream), f"Detecting in {path.name}", stream.frames or None)
        while timed := list(islice(frames, BATCH)):
            batch = Dataset(path.name, "video", [sample for sample, _ in timed])
            fresh = replace(context, frames=Frames())
            found = detect_all(frozen, batch, [], fresh, shown=False).detections
            for (sample, seconds), boxes in zip(timed, found, strict=True):
                picture, kept = drawn(sample, boxes, context.suite, threshold)
                if not results:  # H.264 needs even sides.
                    codec.width, codec.height = (side + side % 2 for side in picture.size)
                size = codec.width, codec.height
                frame = av.VideoFrame.from_image(ImageOps.pad(picture, size))
                frame.pts, frame.time_base = round(seconds * _TICKS), Fraction(1, _TICKS)
                copy.mux(written.encode(frame))
                results.append(FrameResult(seconds=seconds, **vars(kept)))
        if not results:
            raise ValueError("it has no frames")
        copy.mux(written.encode())
    return VideoResult(image=path, picture=draft.replace(out), frames=results)


def _frames(source: Any, stream: Any) -> Iterator[tuple[Sample, float]]:
    """Upright and in square pixels, as a player shows them, and each later than the last."""
    last = -1.0
    for number, frame in enumerate(source.decode(stream)):
        width = round(frame.width * (stream.sample_aspect_ratio or 1))
        image = frame.to_image(width=width).rotate(frame.rotation, expand=True)
        due = max(0, last + 1 / float(stream.guessed_rate or 25))
        last = frame.time if frame.time is not None and frame.time > last else due
        yield Sample(str(number), _Decoded(image), image.width, image.height, Truth.of([])), last

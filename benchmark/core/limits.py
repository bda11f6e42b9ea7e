"""The largest inputs that are read. Past these, a file is refused before any work is done."""

from pathlib import Path

_MIB, _GIB = 1 << 20, 1 << 30

IMAGE_PIXELS = 256_000_000
VIDEO_PIXELS = 8192 * 4352  # In a frame.
PATCH_SIDE = 2048
PATCH_ASPECT = 4  # Its long side over its short one.
FOLDER_PIXELS = 100_000_000  # In all of a folder's patches.
SETTINGS_BYTES = _MIB  # A suite, a cfg, a data.yaml, a palette or a list of class names.
LABEL_BYTES = 16 * _MIB  # One image's labels, or a record.
DATASET_BYTES = _GIB  # A COCO file, a file of detections, or a list of images.
DATASET_FILES = 5_000_000
NESTING = 64
CFG_LAYERS = 2000
CFG_WEIGHTS = 500_000_000
ARCHIVE_BYTES = 16 * _GIB
ARCHIVE_FILES = 1_000_000
# A suite's budgets. The paper's largest are 80,200 steps of 64 images.
STEPS = 1_000_000
BATCH = 1024
REPEATS = 1000


def bounded(path: Path, limit: int) -> Path:
    """Call it under `as_user_error`, which names the file."""
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"it is {size / _MIB:,.1f} MiB, over the limit of {limit // _MIB:,} MiB")
    return path


def read_text(path: Path, limit: int) -> str:
    return bounded(path, limit).read_text("utf-8-sig")

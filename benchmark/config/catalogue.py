"""The suites, detectors and downloads that can be named. Cheap to import, for `list`."""

from dataclasses import dataclass

from platformdirs import user_cache_path

from patchbench.benchmark.config.registry import Entry, Registry

DEFAULT_DATA_ROOT = user_cache_path("patchbench") / "data"
DEFAULT_STORE = user_cache_path("patchbench") / "store"

SUITES = {
    "sample": "Pedestrian scenes drawn by code. Needs no data, and is not ranked with photographs.",
    "pennfudan": "Penn-Fudan: fit on the 96 Penn photographs, test on the 74 from Fudan.",
    "inria": "INRIA Person: fit on Train, test on Test.",
    "paper": "The paper's settings: Darknet-19, trained on full VOC. Needs a GPU and days.",
}

DETECTORS = Registry(
    "detector",
    {
        "yolov2": Entry(
            "patchbench.benchmark.detectors.weights:load_yolov2",
            "The shipped compact YOLOv2, or weights=FILE as written by `train`.",
        ),
        "darknet": Entry(
            "patchbench.benchmark.detectors.darknet:load_darknet",
            "YOLOv2 to v4 and Yolo-Fastest: darknet:cfg=FILE,weights=FILE,names=FILE.",
        ),
        "torchvision": Entry(
            "patchbench.benchmark.detectors.torchvision_models:load_torchvision",
            "Faster R-CNN, RetinaNet, FCOS or SSD: torchvision:name=ssd300_vgg16. "
            "Its weights are a pickle, read as tensors only.",
        ),
        "hf": Entry(
            "patchbench.benchmark.detectors.huggingface:load_huggingface",
            "From Hugging Face: hf:name=facebook/detr-resnet-50.",
            remote=True,
        ),
        "ultralytics": Entry(
            "patchbench.benchmark.detectors.ultralytics_yolo:load_ultralytics",
            "ultralytics:weights=FILE.pt. That file is a pickle and can run code, so trust it.",
        ),
    },
)


@dataclass(frozen=True)
class Archive:
    """`contents` maps a pattern to the number of unpacked files that must match it."""

    url: str
    checksum: str | None
    contents: dict[str, int]


@dataclass(frozen=True)
class Download:
    help: str
    folder: str
    archives: tuple[Archive, ...]


_VOC = "https://thor.robots.ox.ac.uk/pascal/VOC"

DOWNLOADS = {
    "inria": Download(
        "INRIA Person (Dalal and Triggs, 2005). Its official server is often down.",
        "INRIAPerson",
        (
            Archive(
                "ftp://ftp.inrialpes.fr/pub/lear/douze/data/INRIAPerson.tar",
                "md5:6af009c6386c86f78f77e81003df84dc",
                {"Train/annotations/*.txt": 614, "Test/annotations/*.txt": 288},
            ),
        ),
    ),
    "pennfudan": Download(
        "Penn-Fudan pedestrians (Wang, Shi, Song and Shen, 2007), 51 MB.",
        "PennFudanPed",
        (
            Archive(
                "https://www.cis.upenn.edu/~jshi/ped_html/PennFudanPed.zip",
                # Its authors publish no checksum. Several projects pin this one.
                "sha256:9095a9613c95586f1c7f2a327d454833d16e0f5e17e5f83d35027ffd315b48e2",
                {"PNGImages/*.png": 170, "Annotation/*.txt": 170},
            ),
        ),
    ),
    "voc": Download(
        "PASCAL VOC 2007 and 2012 (Everingham et al.), for training detectors.",
        "VOCdevkit",
        (
            Archive(
                f"{_VOC}/voc2007/VOCtrainval_06-Nov-2007.tar",
                "md5:c52e279531787c972589f7e41ab4ae64",
                {"VOC2007/ImageSets/Main/trainval.txt": 1},
            ),
            Archive(
                f"{_VOC}/voc2007/VOCtest_06-Nov-2007.tar",
                "md5:b6e924de25625d8de591ea690078ad9f",
                {"VOC2007/ImageSets/Main/test.txt": 1},
            ),
            Archive(
                f"{_VOC}/voc2012/VOCtrainval_11-May-2012.tar",
                "md5:6cd6e144f989b92b3379bac3b3de84fd",
                {"VOC2012/ImageSets/Main/trainval.txt": 1},
            ),
        ),
    ),
}

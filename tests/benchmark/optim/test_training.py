import pytest
import torch

from patchbench.benchmark.config.settings import Stage, Training
from patchbench.benchmark.core.hashing import stream
from patchbench.benchmark.data.augment import random_colours, random_view
from patchbench.benchmark.data.frames import Frame
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.detectors.networks import compact
from patchbench.benchmark.detectors.yolov2 import YOLOv2
from patchbench.benchmark.methods.evaluation import evaluate
from patchbench.benchmark.optim import checkpoint
from tests.helpers import dataset_of, people


def test_a_detector_learns_from_nothing(make_context):
    context = make_context(drawn_scenes("drawn:fit", 32), scoring={"image_size": 96})
    torch.manual_seed(0)
    start = YOLOv2(compact(), ["person"])
    recipe = Training(stages=[Stage(size=96, steps=80)], batch=8, rate=0.003)
    unseen = drawn_scenes("drawn:test", 16)
    before, after = (
        evaluate(model, unseen, [], context).score("person", context.suite.scoring).ap
        for model in (start, context.train(start, recipe))
    )
    assert before < 5
    assert after > 60


def test_interrupted_training_resumes_to_the_same_weights(m0, make_context, monkeypatch):
    monkeypatch.setattr(checkpoint, "SAVE_EVERY_SECONDS", 0)
    boxes = [(0, 0, 20, 40), (20, 5, 40, 45), (50, 10, 64, 48)]
    dataset = dataset_of(*[((64, 48), boxes[:count]) for count in (0, 1, 3)])
    recipe = Training(stages=[Stage(size=64, steps=2), Stage(size=96, steps=2)], batch=3)

    class Interrupt:
        key, calls = None, 0

        def __call__(self, frame, rng):
            self.calls += 1
            if self.calls == 7:
                raise KeyboardInterrupt
            return frame

    context, edit = make_context(dataset), Interrupt()
    with pytest.raises(KeyboardInterrupt):
        context.train(m0, recipe, edit)
    resumed = context.train(m0, recipe, edit)
    unbroken = make_context(dataset, store="other").train(m0, recipe, edit)
    assert edit.calls == 7 + 6 + 12
    assert resumed.fingerprint() == unbroken.fingerprint() != m0.fingerprint()


@pytest.mark.parametrize("seed", range(20))
def test_boxes_follow_the_pixels_through_augmentation(seed):
    pixels = torch.zeros(3, 120, 160, dtype=torch.uint8)
    pixels[:, 40:90, 50:80] = 255
    view = random_view(Frame("box", pixels, people((50, 40, 80, 90))), 96, stream(seed))
    rows, columns = (view.pixels[0] > 160).nonzero().T
    seen = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert view.truth.boxes[0].tolist() == pytest.approx(list(map(int, seen)), abs=1)


def test_colour_changes_differ_by_image_and_stay_in_range():
    images = random_colours(torch.rand(1, 3, 8, 8).expand(4, -1, -1, -1), stream(0))
    assert 0 <= images.min() < images.max() <= 1
    assert len(images.unique(dim=0)) == 4

import pytest
import torch

from benchmark.data.frames import Frames, TensorCache
from benchmark.data.scenes import drawn_scenes
from benchmark.data.splits import Splits
from benchmark.errors import UserError
from benchmark.suite import Data
from tests.helpers import write_pascal


def ids(dataset):
    return {sample.id for sample in dataset.samples}


def test_held_out_images_are_never_trained_or_fitted_on(tmp_path):
    usual = Splits(Data(i0="drawn:fit", i1="drawn:test"), tmp_path)
    tuning = Splits(Data(i0="drawn:fit", i1="absent", held_out=True), tmp_path)
    assert ids(tuning.i1) == ids(usual.held_out) == ids(usual.i0) - ids(tuning.i0)
    assert ids(usual.training()[0]) == ids(tuning.training()[0]) == ids(tuning.i0)
    assert len(tuning.i1.samples) == 16


def test_a_photograph_on_both_sides_is_refused_by_name(tmp_path):
    scenes = drawn_scenes("street", 3).samples
    seen, unseen = (
        write_pascal(tmp_path / "seen", scenes[:2]),
        write_pascal(tmp_path / "unseen", scenes[1:]),
    )
    with pytest.raises(UserError, match="street-001"):
        _ = Splits(Data(i0=str(seen), i1=str(unseen)), tmp_path).i1
    with pytest.raises(UserError, match="street-001"):
        Splits(Data(i0="drawn:fit", i1=str(unseen), training=[str(seen)]), tmp_path).training()


def test_scenes_are_varied_and_decided_by_their_seed():
    first, again = drawn_scenes("a", 20), drawn_scenes("a", 20)
    assert first.fingerprint == again.fingerprint != drawn_scenes("b", 20).fingerprint
    assert first.samples[0].picture.open() == again.samples[0].picture.open()
    assert {len(sample.truth.boxes) for sample in first.samples} == {1, 2, 3}


def test_images_are_decoded_once():
    frames, (sample,) = Frames(), drawn_scenes("a", 1).samples
    assert frames.load(sample, 64).pixels is frames.load(sample, 64).pixels


def test_the_cache_stops_growing_at_its_capacity():
    cache = TensorCache(capacity=100)
    assert [cache.get(key, lambda: torch.ones(10)).sum() for key in range(5)] == [10] * 5
    assert [key in cache for key in range(5)] == [True, True, False, False, False]

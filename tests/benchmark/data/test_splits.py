from dataclasses import replace

import pytest
import torch
from PIL import Image

from patchbench.benchmark.config.suite import Data
from patchbench.benchmark.core.errors import MissingDataError, UserError
from patchbench.benchmark.data.files import ImageFile
from patchbench.benchmark.data.frames import Frames, TensorCache
from patchbench.benchmark.data.scenes import Scene, drawn_scenes
from patchbench.benchmark.data.splits import Splits
from tests.helpers import reachable, write_pascal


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


def test_a_photograph_that_was_saved_again_is_refused_with_both_names(tmp_path):
    first, second, third = drawn_scenes("street", 3).samples
    seen = write_pascal(tmp_path / "seen", [first, second])
    unseen = write_pascal(tmp_path / "unseen", [replace(second, id="copy"), third])
    png = unseen / "PNGImages" / "copy.png"
    Image.open(png).save(png.with_suffix(".jpg"))
    png.unlink()
    with pytest.raises(UserError, match=r"copy \(unseen\) .* street-001 \(seen\)"):
        Splits(Data(i0=str(seen), i1=str(unseen)), tmp_path).check()
    Splits(Data(i0=str(seen), i1=str(unseen), fixed_camera=True), tmp_path).check()
    with pytest.raises(UserError, match=r"street-001 \(seen\)"):
        Splits(Data(i0="drawn:fit", i1=str(unseen), training=[str(seen)]), tmp_path).training()


def test_the_check_decodes_only_what_a_limit_keeps_and_draws_nothing(tmp_path, monkeypatch):
    files = write_pascal(tmp_path / "files", drawn_scenes("limited", 3).samples)
    opened = []
    for kind in (ImageFile, Scene):
        monkeypatch.setattr(kind, "open", lambda p: opened.append(p) or Image.new("RGB", (8, 8)))
    splits = Splits(Data(i0="drawn:fit", i1=str(files), limit=1), tmp_path)
    splits.check()
    splits.training()
    assert opened == [splits.i1.samples[0].picture]


@pytest.mark.parametrize("held_out", [False, True])
def test_the_training_data_holds_no_path_to_i1(tmp_path, held_out):
    splits = Splits(Data(i0="drawn:fit", i1="drawn:test", held_out=held_out), tmp_path)
    tested, (own,) = splits.i1.samples, splits.training()
    found = reachable(splits.training)
    assert id(own.samples[0].picture) in found
    assert not any(id(part) in found for s in tested for part in (s, s.picture, s.truth, s.id))
    assert not any("drawn:test" in text for text in found.values() if isinstance(text, str))


def test_training_sources_may_be_missing_until_they_are_needed(tmp_path):
    sources = Data(i0="drawn:fit", i1="drawn:test", training=["voc:2007-trainval"])
    training = Splits(sources, tmp_path).training
    with pytest.raises(MissingDataError, match="voc:2007-trainval"):
        training()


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

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.core.housekeeping import inventory, prune
from patchbench.benchmark.core.store import Store


def test_two_users_of_one_store_do_the_work_once(tmp_path):
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.1)
        (folder / "value").write_text("whole")

    with ThreadPoolExecutor(2) as pool:
        folders = list(pool.map(lambda _: Store(tmp_path).fetch("kind", {"a": 1}, make), range(2)))
    assert len(made) == 1
    assert [(folder / "value").read_text() for folder in folders] == ["whole", "whole"]


def test_unfinished_work_is_resumed_and_never_served(tmp_path):
    store = Store(tmp_path)

    def crash(folder):
        (folder / ".progress").write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.fetch("kind", {}, crash)
    assert not store.path("kind", {}).exists()
    folder = store.fetch(
        "kind", {}, lambda draft: (draft / "value").write_text((draft / ".progress").read_text())
    )
    assert sorted(path.name for path in folder.iterdir()) == ["key.json", "sums.json", "value"]


def whole(folder):
    (folder / "value").write_text("whole")


@pytest.mark.parametrize("damage", ["value:whale", "value:", "value", "sums.json:{", "sums.json"])
def test_a_damaged_artifact_is_made_again(tmp_path, damage):
    store, (name, overwritten, content) = Store(tmp_path), damage.partition(":")
    file = store.fetch("kind", {}, whole) / name
    file.write_text(content) if overwritten else file.unlink()
    assert not store.holds("kind", {})
    assert (store.fetch("kind", {}, whole) / "value").read_text() == "whole"


def test_a_store_that_cannot_be_written_serves_what_it_has(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    store = Store(tmp_path)
    folder = store.fetch("kind", {}, whole)
    for name in ("open", "mkdir", "utime"):
        monkeypatch.setattr(os, name, refuse)
    assert store.fetch("kind", {}, whole) == folder
    with pytest.raises(UserError, match=r"Read-only file system.*--cache"):
        store.fetch("kind", {"new": 1}, whole)


def test_pruning_spares_what_is_recent_in_use_or_not_the_stores(tmp_path):
    store = Store(tmp_path)
    old, _ = (store.fetch("kind", {"n": n}, whole) for n in range(2))
    os.utime(old, (0, 0))
    (mine := tmp_path / "photos" / ("a" * 20)).mkdir(parents=True)
    assert [artifact.folder for artifact in prune(tmp_path, 30)] == [old]
    with store.in_use():
        store.fetch("kind", {"n": 2}, lambda draft: (whole(draft), prune(tmp_path, 0)))
    assert len(inventory(tmp_path)) == len(prune(tmp_path, 0)) == 2
    assert not list((tmp_path / "kind").iterdir())
    assert mine.exists()

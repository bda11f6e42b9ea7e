import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmark.store import Store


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
    assert sorted(path.name for path in folder.iterdir()) == ["key.json", "value"]

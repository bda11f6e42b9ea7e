import hashlib
import shutil
import tarfile

import pytest

from benchmark.catalogue import DOWNLOADS, Archive, Download
from benchmark.data.fetch import fetch
from benchmark.data.scenes import drawn_scenes
from benchmark.data.sources import read_path
from benchmark.errors import UserError
from tests.helpers import serving, write_pascal


@pytest.fixture
def server(tmp_path):
    """Serves People.tar and People.zip on loopback."""
    served = tmp_path / "served"
    write_pascal(served / "People", drawn_scenes("street", 2).samples)
    for kind in ("tar", "zip"):
        shutil.make_archive(served / "People", kind, served, "People")
    with serving(served) as address:
        yield address


def download(url, checksum=None, images=2):
    return Download("", "People", (Archive(url, checksum, {"PNGImages/*.png": images}),))


@pytest.mark.parametrize("name", ["People.tar", "People.zip"])
def test_a_dataset_is_fetched_once(server, tmp_path, patchbench, monkeypatch, name):
    checksum = "md5:" + hashlib.md5((tmp_path / "served" / name).read_bytes()).hexdigest()
    monkeypatch.setitem(DOWNLOADS, "pennfudan", download(f"{server}/moved/{name}", checksum))
    patchbench("data", "fetch", "pennfudan", "--mirror", server)
    assert len(read_path(tmp_path / "data" / "People").samples) == 2
    assert "Downloading" not in patchbench("data", "fetch", "pennfudan").output


@pytest.mark.parametrize(
    ("name", "checksum", "images", "complaint"),
    [
        ("People.tar", "md5:" + "0" * 32, 2, "MD5"),
        ("People.zip", None, 3, "whole People"),
        ("absent.zip", None, 2, "404"),
        ("page.zip", None, 2, "not a zip"),
        ("escape.tar", None, 2, "outside"),
    ],
)
def test_a_bad_download_leaves_nothing_behind(server, tmp_path, name, checksum, images, complaint):
    (tmp_path / "served" / "page.zip").write_text("<html>Moved</html>")
    with tarfile.open(tmp_path / "served" / "escape.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(UserError, match=complaint):
        fetch(download(f"{server}/{name}", checksum, images), tmp_path / "data")
    assert [path for path in (tmp_path / "data").iterdir() if path.suffix != ".lock"] == []


def test_the_users_own_files_are_kept(server, tmp_path):
    corrected = tmp_path / "data" / "People" / "Annotation" / "street-000.txt"
    corrected.parent.mkdir(parents=True)
    corrected.write_text("corrected")
    folder = fetch(download(f"{server}/People.zip"), tmp_path / "data")
    assert corrected.read_text() == "corrected"
    assert len(list(folder.rglob("street-*"))) == 4


@pytest.mark.parametrize("name", ["People.tar", "People.zip"])
@pytest.mark.parametrize("limit", ["ARCHIVE_BYTES", "ARCHIVE_FILES"])
def test_an_archive_past_a_limit_is_refused(server, tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(f"benchmark.data.fetch.{limit}", 3)
    with pytest.raises(UserError, match="over the limit"):
        fetch(download(f"{server}/{name}"), tmp_path / "data")
    assert not (tmp_path / "data" / "People").exists()

import hashlib
import shutil
import socket
import socketserver
import tarfile
import threading
from contextlib import suppress

import pytest

from patchbench.benchmark.config.catalogue import DOWNLOADS, Archive, Download
from patchbench.benchmark.core.errors import UserError
from patchbench.benchmark.data.fetch import fetch
from patchbench.benchmark.data.scenes import drawn_scenes
from patchbench.benchmark.data.sources import read_path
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


class FTPHandler(socketserver.StreamRequestHandler):
    """Sends the server's `chunks` for any file, announces no size, and counts what it `sent`."""

    def handle(self):
        with socket.create_server(("127.0.0.1", 0)) as passive, suppress(ConnectionError):
            high, low = divmod(passive.getsockname()[1], 256)
            replies = {b"PASV": b"227 (127,0,0,1,%d,%d)" % (high, low), b"PWD": b'257 "/"'}
            self.wfile.write(b"220 Ready\r\n")
            for line in self.rfile:
                verb = line.split()[0]
                if verb == b"RETR":
                    self.wfile.write(b"150 Sending\r\n")
                    with passive.accept()[0] as data:
                        for chunk in self.server.chunks:
                            data.sendall(chunk)
                            self.server.sent += len(chunk)
                self.wfile.write(replies.get(verb, b"200 Done") + b"\r\n")


@pytest.fixture
def ftp(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), FTPHandler) as ftp:
        ftp.daemon_threads, ftp.sent = True, 0
        ftp.url = f"ftp://127.0.0.1:{ftp.server_address[1]}/pub/People.tar"
        threading.Thread(target=ftp.serve_forever, args=(0.01,), daemon=True).start()
        yield ftp
        ftp.shutdown()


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
    monkeypatch.setattr(f"patchbench.benchmark.data.fetch.{limit}", 3)
    with pytest.raises(UserError, match="over the limit"):
        fetch(download(f"{server}/{name}"), tmp_path / "data")
    assert not (tmp_path / "data" / "People").exists()


def test_a_dataset_is_fetched_over_ftp(server, ftp, tmp_path):
    ftp.chunks = [(tmp_path / "served" / "People.tar").read_bytes()]
    checksum = "md5:" + hashlib.md5(ftp.chunks[0]).hexdigest()
    assert len(read_path(fetch(download(ftp.url, checksum), tmp_path / "data")).samples) == 2


def test_an_ftp_download_is_stopped_at_the_limit(ftp, tmp_path, monkeypatch):
    monkeypatch.setattr("patchbench.benchmark.data.fetch.ARCHIVE_BYTES", 100_000)
    ftp.chunks = [bytes(2**20)] * 64
    with pytest.raises(UserError, match="over the limit"):
        fetch(download(ftp.url), tmp_path / "data")
    assert ftp.sent < 32 * 2**20  # The sockets' buffers take a few MiB.


def test_an_http_download_is_stopped_before_it_is_unpacked(server, tmp_path, monkeypatch):
    monkeypatch.setattr("patchbench.benchmark.data.fetch.ARCHIVE_BYTES", 1000)
    (tmp_path / "served" / "zeros.zip").write_bytes(bytes(1001))
    with pytest.raises(UserError, match="over the limit"):
        fetch(download(f"{server}/zeros.zip"), tmp_path / "data")


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_mirror_cannot_pass_off_another_archive(tmp_path, patchbench, name):
    for archive in DOWNLOADS[name].archives:
        (tmp_path / archive.url.rpartition("/")[2]).write_bytes(b"repacked")
    with serving(tmp_path) as address:
        said = patchbench("data", "fetch", name, "--mirror", address, fails=True).stderr
    assert "does not match the known hash" in said
    assert "unpack your own copy" in said

"""Installing from a channel that the test serves on loopback, over HTTPS with a CA of its own, behind a proxy."""

import contextlib
import dataclasses
import hashlib
import http.server
import io
import os
import socket
import ssl
import subprocess
import tarfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from hpk.base.errors import HpkError
from hpk.tools import download
from hpk.tools.install import install, install_packages
from hpk.tools.lock import Package, read_lock
from hpk.tools.paths import RELEASE, Tools

HOST = "channel.test"  # resolves nowhere, so only the proxy leads there


def make_archive() -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, data in {"bin/tool": b"#!/bin/sh\necho works\n", "share/manual": os.urandom(50_000)}.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o700
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


ARCHIVE = make_archive()
PACKAGE = Package("linux-64", "tool", "1", "0", "tar.bz2", len(ARCHIVE), hashlib.sha256(ARCHIVE).hexdigest(), ["bin/*"])


class Server(http.server.ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.requests: list[Any] = []
        self.faults: list[str] = []  # one for each of the next requests
        self.upstream = 0


class Handler(http.server.BaseHTTPRequestHandler):
    server: Server

    def do_GET(self) -> None:
        self.server.requests.append(self.headers)
        fault = self.server.faults.pop(0) if self.server.faults else ""
        if fault.isdigit():
            self.send_error(int(fault))
            return
        start = 0 if fault == "no ranges" else int(self.headers.get("Range", "bytes=0-")[6:-1])
        body = ARCHIVE[start:]
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write({"cut": body[:10_000], "wrong": body[::-1]}.get(fault, body))

    def do_CONNECT(self) -> None:
        self.server.requests.append(self.path)
        self.send_response(200)
        self.end_headers()
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream, ThreadPoolExecutor() as pool:
            pool.submit(pump, self.connection, upstream)
            pump(upstream, self.connection)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def pump(source: socket.socket, sink: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def serving(tls: ssl.SSLContext | None = None) -> Iterator[Server]:
    with Server() as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def no_site_settings(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name in download.CA_VARIABLES]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(download, "PAUSE", 0)


@pytest.fixture
def channel(monkeypatch: pytest.MonkeyPatch) -> Iterator[Server]:
    with serving() as server:
        monkeypatch.setenv("HPK_CHANNEL", f" http://me:p%40ss@127.0.0.1:{server.server_port}/forge/ ")
        yield server


@pytest.fixture
def proxy(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Server]:
    """Leads to an HTTPS channel whose certificate is tmp_path/ca.crt."""
    request = (
        f"req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN={HOST} -keyout ca.key -out ca.crt"
    )
    command = ["openssl", *request.split(), "-addext", f"subjectAltName=DNS:{HOST}"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.crt", tmp_path / "ca.key")
    with serving(tls) as upstream, serving() as server:
        server.upstream = upstream.server_port
        monkeypatch.setenv("HPK_CHANNEL", f"https://{HOST}/forge")
        monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.server_port}")
        yield server


def install_tool(root: Path, package: Package = PACKAGE) -> Path:
    install_packages([package], root / "prefix", lambda text: None)
    assert subprocess.check_output(root / "prefix/bin/tool") == b"works\n"
    return root / "prefix"


def test_only_the_kept_files_stay_and_anyone_can_run_them(channel: Server, tmp_path: Path) -> None:
    prefix = install_tool(tmp_path)
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".lock", "bin", "prefix", "tool"]
    assert {path.stat().st_mode & 0o777 for path in (prefix, *prefix.rglob("*"))} == {0o755}
    assert channel.requests[0]["Authorization"] == "Basic bWU6cEBzcw=="


@pytest.mark.parametrize("faults", [["cut"], ["cut", "no ranges"], ["429", "cut", "503"]])
def test_a_broken_download_continues(channel: Server, tmp_path: Path, faults: list[str]) -> None:
    channel.faults += faults
    install_tool(tmp_path)
    assert channel.requests[-1]["Range"] == "bytes=10000-"


def test_a_download_that_makes_progress_never_gives_up(channel: Server, tmp_path: Path) -> None:
    channel.faults += ["503", "cut"] * 5
    install_tool(tmp_path)
    assert channel.requests[-1]["Range"] == "bytes=50000-"


def test_the_next_install_continues_a_failed_one(channel: Server, tmp_path: Path) -> None:
    channel.faults += ["cut", "404"]
    with pytest.raises(HpkError, match=r"tool-1-0\.tar\.bz2: the server answered 404") as failure:
        install_tool(tmp_path)
    assert "p%40ss" not in str(failure.value)
    assert not (tmp_path / "prefix").exists()
    install_tool(tmp_path)
    assert channel.requests[-1]["Range"] == "bytes=10000-"


def test_a_damaged_leftover_is_fetched_again(channel: Server, tmp_path: Path) -> None:
    (tmp_path / ".downloads").mkdir()
    (tmp_path / ".downloads" / PACKAGE.filename).write_bytes(b"junk")
    install_tool(tmp_path)


def test_other_bytes_than_the_pinned_ones_are_refused(channel: Server, tmp_path: Path) -> None:
    channel.faults.append("wrong")
    with pytest.raises(HpkError, match="is not the pinned package"):
        install_tool(tmp_path)
    with pytest.raises(HpkError, match="has no bin/other"):
        install_tool(tmp_path, dataclasses.replace(PACKAGE, keep=["bin/other"]))
    assert not (tmp_path / "prefix").exists()


def test_installs_at_the_same_time_download_once(channel: Server, tmp_path: Path) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(install_tool, [tmp_path] * 3))
    assert len(channel.requests) == 1


def test_a_folder_serves_as_a_channel(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "my mirror/linux-64").mkdir(parents=True)
    (tmp_path / "my mirror/linux-64" / PACKAGE.filename).write_bytes(ARCHIVE)
    monkeypatch.setenv("HPK_CHANNEL", str(tmp_path / "my mirror"))
    install_tool(tmp_path / "my tools")


@pytest.mark.parametrize("variable", download.CA_VARIABLES)
def test_the_proxy_and_the_sites_ca_are_used(
    proxy: Server, tmp_path: Path, monkeypatch: pytest.MonkeyPatch, variable: str
) -> None:
    monkeypatch.setenv(variable, str(tmp_path / "ca.crt"))
    install_tool(tmp_path)
    assert proxy.requests == [f"{HOST}:443"]


def test_an_unknown_ca_is_refused_with_the_cure(proxy: Server, tmp_path: Path) -> None:
    with pytest.raises(HpkError, match="set SSL_CERT_FILE"):
        install_tool(tmp_path)


def test_an_installed_folder_is_not_touched(channel: Server, tmp_path: Path) -> None:
    Tools(tmp_path).user_bin.mkdir(parents=True)
    install(tmp_path)
    assert not channel.requests
    assert list(tmp_path.iterdir()) == [Tools(tmp_path).prefix]


def test_a_folder_that_cannot_be_made_is_named(tmp_path: Path) -> None:
    (tmp_path / "file").touch()
    with pytest.raises(HpkError, match=r"file/tools: Not a directory\. Set HPK_TOOLS"):
        install(tmp_path / "file/tools")


def test_another_architecture_is_named(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "login", "6", "1", "ppc64le")))
    with pytest.raises(HpkError, match="this machine is Linux on ppc64le"):
        read_lock()


def test_a_changed_lock_has_a_new_release() -> None:
    digest = hashlib.sha256(repr([(package.sha256, package.keep) for package in read_lock()]).encode()).hexdigest()
    assert (RELEASE, digest[:12]) == (1, "6044f613b8ec")

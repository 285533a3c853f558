"""Installing for Arm from mock sites on loopback, programs that are fetched when needed, and a user's own builds."""

import functools
import hashlib
import http.server
import io
import json
import os
import subprocess
import tarfile
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest
import zstandard

from hpk.base.errors import HpkError
from hpk.commands.home import Home
from hpk.commands.join import _user_of
from hpk.commands.launch import ensure_tools
from hpk.tools import extras, own
from hpk.tools.install import install, install_packages
from hpk.tools.lock import SUBDIRS, Package, Pin, Release, read_lock
from hpk.tools.paths import Tools

LOCKS = Path(extras.__file__).parent


def script(name: str) -> bytes:
    return f"#!/bin/sh\necho {name}\n".encode()


def archive(mode: str, *paths: str) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=mode) as tar:
        for path in paths:
            data, member = script(Path(path).name), tarfile.TarInfo(path)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


class Sites:
    """conda-forge under forge/, and each maker's site under its host's name."""

    def __init__(self, root: Path) -> None:
        self.root, self.index = root, {}

    def put(self, name: str, data: bytes) -> None:
        path = self.root / name.removeprefix("https://")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)

    def publish(self, pin: Pin, checksums: str = "{hash}  {name}\n") -> None:
        if isinstance(pin, Release):
            data = archive("w:gz", pin.member) if pin.member else script(pin.name)
            self.put(pin.url, data)
            self.put(pin.checksums, checksums.format(hash=sha256(data), name=Path(pin.url).name).encode())
            return
        build = pin.build.replace("*", "h1")
        data = archive("w:bz2", *(path.replace("*", "1") for path in pin.keep))
        filename = f"{pin.name}-{pin.version}-{build}.tar.bz2"
        self.put(f"forge/{pin.subdir}/{filename}", data)
        record = {"name": pin.name, "version": pin.version, "build": build, "build_number": 0, "depends": []}
        self.index[filename] = record | {"size": len(data), "sha256": sha256(data)}
        index = json.dumps({"info": {"subdir": pin.subdir}, "packages": self.index}).encode()
        self.put(f"forge/{pin.subdir}/repodata.json.zst", zstandard.compress(index))


@pytest.fixture
def sites(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Sites]:
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "sites")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("HPK_CHANNEL", f"http://127.0.0.1:{server.server_port}/forge")
        monkeypatch.setenv("HPK_RELEASES", f"http://127.0.0.1:{server.server_port}")
        yield Sites(tmp_path / "sites")
        server.shutdown()


def be(machine: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(os, "uname", lambda: os.uname_result(("Linux", "login", "6", "1", machine)))


def says(program: Path) -> str:
    return subprocess.check_output(program, text=True).strip()


def release(name: str) -> Release:
    return Release(name, "1", f"https://maker.test/v1/{name}.tgz", "https://maker.test/v1/SUMS", f"v1/{name}")


@pytest.mark.parametrize("folder", [LOCKS, *(LOCKS / "optional" / name for name in extras.names())], ids=str)
def test_each_architecture_has_the_same_programs(folder: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    found = []
    for machine in SUBDIRS:
        be(machine, monkeypatch)
        found.append({(name, pin.version) for pin in read_lock(folder) for name in pin.programs})
    assert found[0] == found[1] and found[0]


def test_arm_gets_every_program(sites: Sites, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    be("aarch64", monkeypatch)
    # A mock cannot serve what is pinned by its hash. Those packages hold only libraries.
    pins = [pin for pin in read_lock() if pin.programs]
    monkeypatch.setattr("hpk.tools.install.read_lock", lambda: pins)
    for pin in pins:
        sites.publish(pin)
    tools = install(tmp_path / "tools")
    assert tools.prefix.name.startswith("aarch64-") and says(tools.user_bin / "kubectl") == "kubectl"
    assert {says(path) for path in tools.runtime_bin.iterdir()} == {name for pin in pins for name in pin.programs}


@pytest.mark.parametrize(
    "checksums", ["{hash}", "{hash} *release/{name}\r\n", "0" * 64 + "  other-{name}\n{hash}  ./{name}\n"]
)
def test_checksums_are_read_as_makers_write_them(sites: Sites, tmp_path: Path, checksums: str) -> None:
    sites.publish(release("tool"), checksums)
    install_packages([release("tool")], tmp_path / "prefix", print)
    assert says(tmp_path / "prefix/bin/tool") == "tool"


@pytest.mark.parametrize(
    ("checksums", "cause"),
    [("0" * 64, "its sha256 is"), ("{hash}  other.tgz\n", "has no checksum for"), ("<html>", "has no checksum for")],
)
def test_a_release_needs_its_makers_checksum(sites: Sites, tmp_path: Path, checksums: str, cause: str) -> None:
    sites.publish(release("tool"), checksums)
    with pytest.raises(HpkError, match=cause):
        install_packages([release("tool")], tmp_path / "prefix", print)
    assert not (tmp_path / "prefix").exists()


def test_a_package_without_a_hash_must_match_the_index(sites: Sites, tmp_path: Path) -> None:
    package = Package("linux-aarch64", "tool", "1", "*_0", "", 0, "", ["bin/tool"])
    sites.publish(package)
    sites.put("forge/linux-aarch64/tool-1-h1_0.tar.bz2", archive("w:bz2", "bin/other"))
    with pytest.raises(HpkError, match="its sha256 is"):
        install_packages([package], tmp_path / "prefix", print)
    with pytest.raises(HpkError, match=r"has no tool-2-.*tools\.programs"):
        install_packages([Package("linux-aarch64", "tool", "2", "*_0", "", 0, "", ["bin/tool"])], tmp_path / "p", print)


def test_an_optional_program_is_fetched_once(sites: Sites, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(extras, "read_lock", lambda folder: [release(folder.name)])
    sites.publish(release("tool"))
    roots = tmp_path / "not ours/tools", tmp_path / "tools"
    program = extras.ensure("tool", roots, {})
    assert says(program) == "tool" and program.is_relative_to(roots[1])
    sites.put(release("tool").url, b"")
    assert extras.ensure("tool", roots[::-1], {}) == program
    assert extras.ensure("tool", roots, {"tool": Path("/own")}) == Path("/own")


def test_an_own_build_replaces_a_download(sites: Sites, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(own, "read_lock", lambda: [release("etcd"), release("kubectl")])
    monkeypatch.setenv("HOME", str(tmp_path))
    sites.publish(release("kubectl"))
    (tmp_path / "my etcd").write_bytes(script("mine"))
    for assignment in ("tools.programs.etcd=~/my etcd", "tools.programs={etcd: ~/my etcd}"):
        programs = Home(tmp_path, tmp_path).settings([assignment]).tools.programs
        assert programs == {"etcd": tmp_path / "my etcd"}
    with pytest.raises(HpkError, match="not a program that you can run"):
        own.with_own(tmp_path / "tools", programs, tmp_path / "own")
    (tmp_path / "my etcd").chmod(0o755)
    with pytest.raises(HpkError, match="no program 'ectd'"):
        own.with_own(tmp_path / "tools", {"ectd": tmp_path / "my etcd"}, tmp_path / "own")
    tools = own.with_own(tmp_path / "tools", programs, tmp_path / "own")
    assert (says(tools.program("etcd")), says(tools.user_bin / "kubectl")) == ("mine", "kubectl")
    assert not Tools(tmp_path / "tools").installed()


@pytest.mark.parametrize("assignment", ["tools.programs.ectd=/bin/sh", "tools.programs.etcd=/absent"])
def test_an_own_build_that_is_refused_is_not_remembered(tmp_path: Path, assignment: str) -> None:
    home = Home(tmp_path, tmp_path / "tools")
    with pytest.raises(HpkError, match=r"tools\.programs"):
        home.remember([assignment])
    assert not home.settings().tools.programs


def test_run_and_join_need_no_download_of_a_replaced_program(
    sites: Sites, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(own, "read_lock", lambda: [release("etcd"), release("kubectl")])
    sites.publish(release("etcd"))
    home, kubectl = Home(tmp_path, tmp_path / "tools"), tmp_path / "kubectl"
    kubectl.write_bytes(script("""'{"users": [{"user": {"token": "mine"}}]}'"""))
    kubectl.chmod(0o755)
    ensure_tools(home, home.settings([f"tools.programs.kubectl={kubectl}"]))
    home.remember([f"tools.programs.kubectl={kubectl}"])
    assert _user_of(home, tmp_path / "kubeconfig") == {"token": "mine"}

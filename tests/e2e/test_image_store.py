"""The store with the real sqfstar, against registries on loopback."""

import asyncio
import base64
import bz2
import contextlib
import gzip
import json
import lzma
import os
import random
import ssl
import subprocess
import sys
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import pytest
import zstandard
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from hpk.config.settings import Settings
from hpk.images.errors import PullError
from hpk.images.store import ImageStore
from hpk.model.plan import Image
from hpk.tools.paths import Tools
from tests.harness.lab import Lab
from tests.images.registry import Registry, answer, cut_short
from tests.images.tiny import ARCHITECTURE, Tiny, file, folder, hardlink, symlink, tar

HELLO = tar(file("hello", "world"))
NOISE = tar(file("noise", random.Random(1).randbytes(300_000)))
Stores = Callable[..., ImageStore]


@pytest.fixture
def tools(lab: Lab) -> Tools:
    return Tools(lab.dir.parents[1] / "tools")


@pytest.fixture
def stores(tmp_path: Path, tools: Tools, monkeypatch: pytest.MonkeyPatch) -> Stores:
    """Each store is like another process's view of one folder."""
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name == "DOCKER_CONFIG"]:
        monkeypatch.delenv(name)
    return lambda **images: ImageStore(tmp_path / "my images", tools.root, Settings(images=images))


@contextlib.asynccontextmanager
async def serving(**options: Any) -> AsyncIterator[Registry]:
    registry = Registry()
    server = Server(registry.app)
    await server.start_server(**options)
    registry.host = f"127.0.0.1:{server.port}"
    try:
        yield registry
    finally:
        await server.close()


@pytest.fixture
async def registry() -> AsyncIterator[Registry]:
    async with serving() as started:
        yield started


def unsquashfs(tools: Tools, image: Image, option: str, *paths: str) -> str:
    command = [tools.program("unsquashfs"), "-offset", str(image.offset), option, image.path, *paths]
    return subprocess.check_output(command, text=True)


def pull_secret(host: str, login: str) -> dict[str, Any]:
    config = {"auths": {host: {"auth": base64.b64encode(login.encode()).decode()}}}
    return {"data": {".dockerconfigjson": base64.b64encode(json.dumps(config).encode()).decode()}}


async def test_a_pull_gives_the_exact_files_and_configuration(stores: Stores, registry: Registry, tools: Tools) -> None:
    long = "n" * 200
    layer = tar(
        *(folder(".", 0o750), folder("tmp", 0o1777), file("su", mode=0o4711, uid=7), hardlink(long, "su")),
        *(file("é *", mode=0), symlink("link", f"{long}/{long}")),
    )
    config = {"Entrypoint": ["a b"], "Cmd": None, "Env": ["A=$B"], "User": "7", "StopSignal": "SIGQUIT"}
    tiny = Tiny(layer, compress=zstandard.compress, **config).beside(Tiny(HELLO, architecture="s390x"))
    store, name = stores(), registry.add(tiny)
    assert store.find(name) is None
    image = await store.pull(name)
    assert (image.entrypoint, image.cmd, image.env) == (("a b",), (), ("A=$B",))
    assert (image.user, image.stop_signal, image.architecture) == ("7", "SIGQUIT", ARCHITECTURE)
    assert image.id == f"{registry.host}/team/app@{tiny.top['digest']}"
    assert stores().find(name) == stores().find(image.id) == image
    rows = [line.split(None, 5) for line in unsquashfs(tools, image, "-lln").splitlines()]
    assert {owner for _, owner, *_ in rows} == {"0/0"}
    assert {row[5].removeprefix("squashfs-root"): row[0] for row in rows} == {
        "": "drwxr-x---",
        "/tmp": "drwxrwxrwt",
        "/su": "-rws--x--x",
        f"/{long}": "-rws--x--x",
        "/é *": "----------",
        f"/link -> {long}/{long}": "lrwxrwxrwx",
    }


async def test_many_callers_download_once_and_a_moved_tag_is_followed(stores: Stores, registry: Registry) -> None:
    tiny, one, other, both = Tiny(HELLO), stores(), stores(), asyncio.Barrier(2)

    async def together(request: web.Request, data: bytes) -> web.Response:
        """Neither store may finish before the other has asked, or the late one would have nothing to compete for."""
        await asyncio.wait_for(both.wait(), 120)
        return web.Response(body=data)

    name, registry.faults["1"] = registry.add(tiny), [together, together]
    leaver = asyncio.create_task(one.pull(name))
    pulls = asyncio.gather(*(store.pull(name) for store in [one, other] * 10))
    await asyncio.sleep(0)
    leaver.cancel()
    (first,) = set(await pulls)
    assert (registry.gets("1"), registry.gets(tiny.layer_blobs[0]["digest"])) == (2, 1)
    assert await one.pull(name) == first and registry.gets("1") == 2  # only a HEAD
    registry.add(Tiny(NOISE))
    assert (await one.pull(name)).path != first.path and Path(first.path).exists()


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
async def test_pull_secrets_open_a_private_registry(stores: Stores, registry: Registry, scheme: str) -> None:
    registry.login, registry.scheme = "me:pass:wörd", scheme
    store, name = stores(), registry.add(Tiny(HELLO))
    wrong, elsewhere = pull_secret(registry.host, "me:wrong"), pull_secret("other.example", registry.login)
    right = pull_secret(registry.host, registry.login)
    refused, allowed = await asyncio.gather(
        store.pull(name, [wrong, elsewhere]), store.pull(name, [wrong, right]), return_exceptions=True
    )
    assert "401" in str(refused) and "imagePullSecrets" in str(refused)
    assert isinstance(allowed, Image)
    with pytest.raises(PullError, match="401"):
        await store.pull(name)


async def test_a_redirect_gets_no_credentials(stores: Stores, registry: Registry) -> None:
    async with serving() as storage:
        tiny, registry.login = Tiny(HELLO), "me:secret"
        name, digest = registry.add(tiny), tiny.layer_blobs[0]["digest"]
        storage.add(tiny)
        path, secrets = f"/v2/bucket/blobs/{digest}?signature=a%2Fb%3D", [pull_secret(registry.host, registry.login)]
        registry.faults[digest] = [answer(307, Location=f"http://{storage.host}{path}")] * 2
        storage.login, storage.scheme = "who:ever", "Basic"
        with pytest.raises(PullError, match="401"):
            await stores().pull(name, secrets)
        storage.login = ""
        await stores().pull(name, secrets)
        assert [(seen.raw_path, seen.headers.get("Authorization")) for seen in storage.requests] == [(path, None)] * 2


async def test_429_is_waited_out_or_remembered(stores: Stores, registry: Registry) -> None:
    store, name, other = stores(), registry.add(Tiny(HELLO)), registry.add(Tiny(NOISE), "2")
    registry.faults = {"1": [answer(429, Retry_After="0"), answer(503)], "2": [answer(429, Retry_After="600")]}
    await store.pull(name)
    for _ in range(2):
        with pytest.raises(PullError, match="429"):
            await store.pull(other)
    assert registry.gets("2") == 1 and store.find(other) is None


async def test_an_interrupted_pull_leaves_no_image_and_goes_on_later(stores: Stores, registry: Registry) -> None:
    tiny, store = Tiny(HELLO, NOISE), stores()
    name, (small, large) = registry.add(tiny), (blob["digest"] for blob in tiny.layer_blobs)
    registry.faults[large] = [cut_short] * 4
    with pytest.raises(PullError, match="broke off"):
        await store.pull(name)
    assert store.find(name) is None
    image = await store.pull(name)
    assert (registry.gets(small), registry.gets(large)) == (1, 5)
    assert not any(Path(image.path).parents[1].glob("work/*"))


async def test_a_killed_pull_leaves_no_image_and_no_lock(
    stores: Stores, registry: Registry, tools: Tools, tmp_path: Path
) -> None:
    tiny, asked = Tiny(NOISE), asyncio.Event()

    async def stall(request: web.Request, data: bytes) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Length": str(len(data))})
        await response.prepare(request)
        await response.write(data[: len(data) // 2])
        asked.set()
        await puller.wait()
        return response

    name, registry.faults[tiny.layer_blobs[0]["digest"]] = registry.add(tiny), [stall]
    (tmp_path / "config.yaml").write_text("images: {folder: my images}")
    env = os.environ | {"HPK_HOME": str(tmp_path), "HPK_TOOLS": str(tools.root)}
    puller = await asyncio.create_subprocess_exec(sys.executable, "-m", "hpk", "image", "pull", name, env=env)
    await asyncio.wait_for(asked.wait(), 120)
    puller.kill()
    await puller.wait()
    assert stores().find(name) is None
    assert "noise" in unsquashfs(tools, await stores().pull(name), "-ls")


@pytest.mark.parametrize("damaged", ["layer", "config", "manifest"])
async def test_wrong_content_is_refused(stores: Stores, registry: Registry, damaged: str) -> None:
    tiny = Tiny(HELLO)
    registry.add(tiny)
    key = dict(zip(("layer", "config", "manifest"), tiny.blobs, strict=True))[damaged]
    registry.content[key] = registry.content[key][::-1]
    with pytest.raises(PullError, match="does not match its digest"):
        await stores().pull(f"{registry.host}/team/app@{tiny.top['digest']}")
    assert not stores().catalog.entries()


async def test_refusals_name_their_cause(stores: Stores, registry: Registry) -> None:
    foreign = Tiny(HELLO, architecture="s390x")
    registry.content |= {"huge": bytes(9 << 20), "page": b"<html>", "old": b'{"schemaVersion": 1}'}
    registry.add(foreign, "single")
    registry.add(foreign.beside(Tiny(HELLO, architecture="ppc64le")), "index")
    registry.add(Tiny(tar(file("zeros", bytes(2 << 20)))), "bomb")
    for tag, cause in {
        "absent": "404 Not Found: manifest unknown",
        "single": f"built for linux/s390x, but the nodes need linux/{ARCHITECTURE}",
        "index": "built for linux/ppc64le, linux/s390x",
        "huge": "larger than 8 MiB",
        "page": "manifest is not valid",
        "old": "schema 1",
        "bomb": "images.max_size",
    }.items():
        with pytest.raises(PullError, match=cause):
            await stores(max_size="1M").pull(f"{registry.host}/team/app:{tag}")
    image = await stores(architecture="ppc64le").pull(f"{registry.host}/team/app:index")
    assert image.architecture == "ppc64le" and stores().find(image.id) is None


async def test_mirrors_are_tried_in_order_through_a_proxy(
    stores: Stores, registry: Registry, monkeypatch: pytest.MonkeyPatch
) -> None:
    registry.add(Tiny(HELLO))
    monkeypatch.setenv("http_proxy", f"http://me:secret@{registry.host}")  # it answers for any host
    async with serving() as empty:
        await stores(mirrors={"docker.io": f"http://{empty.host}, http://mirror.invalid"}).pull("team/app:1")
        assert len(empty.requests) == 1
    assert all(seen.host == "mirror.invalid" and "Proxy-Authorization" in seen.headers for seen in registry.requests)


async def test_the_sites_authority_is_trusted_once_named(stores: Stores, tmp_path: Path) -> None:
    certificate, key = tmp_path / "site.crt", tmp_path / "site.key"
    request = "openssl req -x509 -nodes -newkey ed25519 -subj /CN=site -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(certificate, key)
    async with serving(ssl=tls) as registry:
        name = registry.add(Tiny(HELLO))
        with pytest.raises(PullError, match=r"images\.ca_file"):
            await stores().pull(name)
        await stores(ca_file=certificate).pull(name)


async def test_an_expired_token_is_replaced(stores: Stores, registry: Registry) -> None:
    async def expire(request: web.Request, data: bytes) -> web.Response:
        registry.token = "second"
        return web.Response(body=data)

    registry.login, registry.faults["1"] = "me:secret", [expire]
    await stores().pull(registry.add(Tiny(HELLO)), [pull_secret(registry.host, registry.login)])


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress, lzma.compress, bz2.compress])
async def test_archives_are_imported_under_their_own_names(
    stores: Stores, tools: Tools, tmp_path: Path, compress: Callable[[bytes], bytes]
) -> None:
    tiny, store, path = Tiny(HELLO, NOISE, HELLO), stores(), tmp_path / "archive"
    path.write_bytes(compress(tiny.docker_archive(["app:1", "team.example/app:2"])))
    entries = await store.import_file(path)
    path.write_bytes(compress(tiny.oci_archive({"org.opencontainers.image.ref.name": "app:3"})))
    entries += await store.import_file(path) + await store.import_file(path, "app:4")
    assert [entry.name.rpartition("/")[2] for entry in entries] == ["app:1", "app:2", "app:3", "app:4"]
    assert len({entry.image.path for entry in entries}) == 1
    assert unsquashfs(tools, entries[0].image, "-cat", "hello") == "world"


async def test_bad_archives_leave_nothing(stores: Stores, tmp_path: Path) -> None:
    tiny, path, secret = Tiny(NOISE), tmp_path / "archive", tmp_path / "secret"
    secret.write_bytes(tiny.config)
    outward = [{"Config": "link", "RepoTags": ["a:1"]}]
    for content, cause in [
        (b"", "not an OCI archive"),
        (b"text" * 500, "not an image archive"),
        (gzip.compress(bytes(1 << 24)), "not an image archive"),
        (HELLO, "not an OCI archive"),
        (tiny.docker_archive(None), "holds no image name"),
        (tiny.oci_archive({"org.opencontainers.image.ref.name": "1.0"}), "holds no image name"),
        (tiny.docker_archive(["a:1"])[:200_000], "cut short"),
        (gzip.compress(tiny.docker_archive(["a:1"]))[:200_000], "damaged"),
        (tiny.docker_archive(["a:1"]).replace(NOISE[9000:9010], bytes(10)), "does not match its digest"),
        (tar(file("manifest.json", json.dumps(outward)), symlink("link", str(secret))), "lacks link"),
        (tar(file("index.json", '{"manifests": [{"digest": "sha256:../../secret", "size": 1}]}')), "not valid"),
        (gzip.compress(tar(file("zeros", bytes(2 << 20)))), "images.max_size"),
    ]:
        path.write_bytes(content)
        with pytest.raises(PullError, match=cause):
            await stores(max_size="1M").import_file(path)
    assert {file.name for file in (tmp_path / "my images").rglob("*") if file.is_file()} <= {"format", "lock"}


async def test_only_unused_pulled_images_are_collected(stores: Stores, registry: Registry, tmp_path: Path) -> None:
    store, tags = stores(), ("idle", "running", "recent")
    images = {tag: await store.pull(registry.add(Tiny(HELLO, Cmd=[tag]), tag)) for tag in tags}
    (tmp_path / "archive").write_bytes(Tiny(HELLO).docker_archive(["app:imported"]))
    await store.import_file(tmp_path / "archive")
    (tmp_path / "my images/work/abandoned").mkdir()
    for path in (tmp_path / "my images").rglob("*"):
        os.utime(path, (0, 0))
    store.find(f"{registry.host}/team/app:recent")
    await store.collect({images["running"].path})
    await stores().collect(set())  # another cluster, which has no pods
    assert {entry.name.rpartition(":")[2] for entry in store.catalog.entries()} == {"running", "recent", "imported"}
    assert not Path(images["idle"].path).exists() and not any(tmp_path.glob("my images/work/*"))

    store.remove(f"{registry.host}/team/app:running", in_use={images["running"].path})
    store.remove(f"{registry.host}/team/app:recent", in_use=set())
    assert [Path(images[tag].path).exists() for tag in tags] == [False, True, False]


async def test_damage_to_the_store_is_mended_and_a_newer_one_refused(
    stores: Stores, registry: Registry, tmp_path: Path
) -> None:
    store, name = stores(), registry.add(Tiny(HELLO))
    image = await store.pull(name)
    for damaged in (Path(image.path), *tmp_path.glob("my images/names/*")):
        os.truncate(damaged, damaged.stat().st_size - 1)
        assert store.find(name) is None
        assert await store.pull(name) == image
    (tmp_path / "my images/format").write_text("2\n")
    with pytest.raises(PullError, match="upgrade hpk"):
        await store.pull(name)

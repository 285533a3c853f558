"""Pulls as real registries and real quotas make them hard. The store's tests lend their fixtures."""

import asyncio
import base64
import contextlib
import errno
import json
import os
import random
from pathlib import Path

import pytest

from hpk.base import libc
from hpk.images import download, flatten
from hpk.images.errors import PullError
from hpk.images.pieces import Writer
from hpk.tools.paths import Tools
from tests.e2e.test_image_store import HELLO, NOISE, Stores, pull_secret, registry, serving, stores, tools, unsquashfs
from tests.images.registry import Registry, answer, cut_after, cut_short
from tests.images.tiny import Tiny, file, tar

__all__ = ["registry", "stores", "tools"]
LOGIN = "me:secret"


@pytest.fixture(autouse=True)
def plain_home(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    monkeypatch.setattr(download, "PAUSE", 0)
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)


def ranges(registry: Registry, digest: str) -> list[int]:
    return [seen.http_range.start or 0 for seen in registry.requests if seen.match_info["key"] == digest]


def no_quota(*arguments: object) -> None:
    raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))


async def test_a_download_that_makes_progress_never_gives_up(stores: Stores, registry: Registry) -> None:
    tiny = Tiny(NOISE)
    name, digest = registry.add(tiny), tiny.layer_blobs[0]["digest"]
    registry.faults[digest] = [cut_after(10_000), cut_after(0), cut_after(0)] * 20
    await stores().pull(name)
    assert sorted(set(ranges(registry, digest))) == list(range(0, 200_001, 10_000))


@pytest.mark.parametrize("damaged", [False, True])
async def test_a_partial_layer_serves_the_next_process(
    stores: Stores, registry: Registry, tmp_path: Path, damaged: bool
) -> None:
    tiny = Tiny(NOISE)
    name, digest = registry.add(tiny), tiny.layer_blobs[0]["digest"]
    registry.faults[digest] = [cut_after(200_000), cut_short, answer(404)]
    with pytest.raises(PullError, match="404"):
        await stores().pull(name)
    if damaged:
        next(tmp_path.glob("my images/work/*/sha256-*")).write_bytes(bytes(200_000))
    await stores().pull(name)
    assert ranges(registry, digest) == [0, 200_000, 200_000, 200_000] + [0] * damaged


async def test_the_peak_is_little_more_than_the_image(
    stores: Stores, registry: Registry, tools: Tools, tmp_path: Path
) -> None:
    noise = random.Random(2)
    large = tar(*(file(f"f{number}", noise.randbytes(2 << 20)) for number in range(20)))
    name, peak = registry.add(Tiny(HELLO, large, tar(file(".wh.hello")), HELLO, compress=bytes)), 0
    pull = asyncio.create_task(stores().pull(name))
    while (await asyncio.wait([pull], timeout=0.005))[1]:
        with contextlib.suppress(FileNotFoundError):
            # The draft is measured first, so that a pause between the two cannot count the same bytes twice.
            files = [*tmp_path.glob("my images/work/*/*.sif"), *tmp_path.glob("my images/work/*/sha256-*")]
            peak = max(peak, sum(path.stat().st_size for path in files))
    assert 0.5 < peak / Path(pull.result().path).stat().st_size < 1.1
    assert unsquashfs(tools, pull.result(), "-cat", "hello") == "world"


async def test_only_what_a_failed_conversion_used_up_is_fetched_again(
    stores: Stores, registry: Registry, monkeypatch: pytest.MonkeyPatch
) -> None:
    async def killed(self: object, config: bytes, layers: list[flatten.Layer], workshop: Path) -> None:
        layers[0].pieces.path(1 << 20).unlink()
        raise PullError("killed")

    tiny = Tiny(tar(file("noise", random.Random(3).randbytes(4 << 20))), compress=bytes)
    name = registry.add(tiny)
    with monkeypatch.context() as patch, pytest.raises(PullError, match="killed"):
        patch.setattr("hpk.images.builder.Builder.build", killed)
        await stores().pull(name)
    await stores().pull(name)
    assert ranges(registry, tiny.layer_blobs[0]["digest"]) == [0, 1 << 20]


async def test_too_little_room_is_found_before_the_download(
    stores: Stores, registry: Registry, monkeypatch: pytest.MonkeyPatch
) -> None:
    tiny = Tiny(NOISE)
    name = registry.add(tiny)
    monkeypatch.setattr(libc, "fallocate", no_quota)
    with pytest.raises(PullError, match=r"needs about 30\d.*quota exceeded.*images\.folder"):
        await stores().pull(name)
    manifest = json.loads(registry.content["1"])
    manifest["layers"][0]["size"] = 1 << 55
    registry.content["1"] = json.dumps(manifest).encode()
    with pytest.raises(PullError, match=r"No space left on device, only .* is free"):
        await stores(max_size="100P").pull(name)
    assert registry.gets(tiny.layer_blobs[0]["digest"]) == 0


async def test_a_quota_that_shows_only_on_writing_costs_one_download(
    stores: Stores, registry: Registry, monkeypatch: pytest.MonkeyPatch
) -> None:
    tiny, store = Tiny(NOISE), stores()
    name = registry.add(tiny)
    with monkeypatch.context() as patch:
        patch.setattr(Writer, "write", no_quota)
        patch.setattr(os, "posix_fallocate", no_quota)
        for _ in range(3):
            with pytest.raises(PullError, match="quota exceeded"):
                await store.pull(name)
    assert registry.gets(tiny.layer_blobs[0]["digest"]) == 1
    await store.pull(name)


@pytest.mark.parametrize("path", ["/hub", "/hub/", "/v2/hub"])
async def test_a_mirror_may_be_a_project_of_harbor(stores: Stores, registry: Registry, path: str) -> None:
    registry.add(Tiny(HELLO))
    registry.login, registry.repository = LOGIN, "hub/library/busybox"
    store = stores(mirrors={"docker.io": f"http://{registry.host}{path}"})
    image = await store.pull("busybox:1", [pull_secret(f"{registry.host}/hub", LOGIN)])
    assert image.id.startswith("docker.io/library/busybox@")
    asked = {(seen.match_info["repository"], seen.query["ns"]) for seen in registry.requests}
    assert asked == {("hub/library/busybox", "docker.io")}


async def test_a_redirect_may_want_an_anonymous_token(stores: Stores, registry: Registry) -> None:
    async with serving() as storage:
        tiny, registry.login = Tiny(HELLO), LOGIN
        name = registry.add(tiny)
        storage.add(tiny)
        storage.anonymous, storage.repository, storage.token = True, "prod/images/app", "anyone"
        for key in registry.content:
            kind = "manifests" if key == "1" else "blobs"
            registry.faults[key] = [answer(307, Location=f"http://{storage.host}/v2/prod/images/app/{kind}/{key}")]
        await stores().pull(name, [pull_secret(registry.host, LOGIN)])
        assert [seen.headers.get("Authorization") for seen in storage.requests] == [None, "Bearer anyone"] * 3


async def test_every_tools_login_file_is_read(
    stores: Stores, registry: Registry, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    registry.login, name = LOGIN, registry.add(Tiny(HELLO))
    monkeypatch.setenv("REGISTRY_AUTH_FILE", str(tmp_path / "named.json"))
    config = {"auths": {f"{registry.host}/team": {"auth": base64.b64encode(LOGIN.encode()).decode()}}}
    docker, podman = ".docker/config.json", ("named.json", "run/containers/auth.json", ".config/containers/auth.json")
    for place in (docker, *podman, ".apptainer/docker-config.json", ".singularity/docker-config.json"):
        with pytest.raises(PullError, match="401"):
            await stores().pull(name)
        (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / place).write_text(json.dumps(config), encoding="utf-8-sig")
        await stores().pull(name)
        (tmp_path / place).unlink()


async def test_credential_helpers_are_asked(
    stores: Stores, registry: Registry, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    name, config = registry.add(Tiny(HELLO)), tmp_path / ".docker/config.json"
    config.parent.mkdir()
    helper, reply = tmp_path / "docker-credential-vault", '{"Username": "me", "Secret": "secret"}'
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {registry.host}' ] && echo '{reply}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    config.write_text('{"credsStore": "desktop"}')
    await stores().pull(name)
    registry.login = LOGIN
    named = {"credHelpers": {registry.host: "vault"}}
    secret = {"data": {".dockerconfigjson": base64.b64encode(json.dumps(named).encode()).decode()}}
    with pytest.raises(PullError, match=r"401.*docker-credential-desktop.*not found"):
        await stores().pull(name, [secret])
    for content in (named | {"credsStore": "desktop"}, {"credsStore": "vault", "auths": {registry.host: {}}}):
        config.write_text(json.dumps(content))
        await stores().pull(name)


async def test_every_caller_sees_the_progress(stores: Stores, registry: Registry) -> None:
    tiny, store, seen = Tiny(NOISE), stores(), []

    async def look(*arguments):
        seen.append(str(store.progress(f"docker://{name}")))
        return await cut_after(150_000)(*arguments)

    name, registry.faults[tiny.layer_blobs[0]["digest"]] = registry.add(tiny), [look, look]
    await store.pull(name)
    assert [text.rpartition(" ")[2] for text in seen] == ["(0%)", "(49%)"] and store.progress(name) is None

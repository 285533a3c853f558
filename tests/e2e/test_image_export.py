"""Exports and pushes, with the real unsquashfs and against a registry on loopback."""

import json
import tarfile
from pathlib import Path

import pytest

from hpk.base.threads import in_thread
from hpk.commands.export import export_image
from hpk.commands.home import Home
from hpk.config.settings import ImageSettings
from hpk.images import export, names
from hpk.images.errors import PullError
from hpk.images.push import push
from hpk.tools.paths import Tools
from tests.e2e.test_image_store import NOISE, Stores, registry, stores, tools, unsquashfs
from tests.images.registry import Registry, answer
from tests.images.tiny import Tiny, entry, file, folder, hardlink, symlink, tar

__all__ = ["registry", "stores", "tools"]


async def test_an_export_has_the_exact_files_and_configuration(
    stores: Stores, registry: Registry, tools: Tools, tmp_path: Path
) -> None:
    entries = [
        *(
            folder("d", 0o1777),
            file('a b"c\\d\n', "one", uid=7, gid=8, mode=0o4711),
            hardlink("d/li\nnk", 'a b"c\\d\n'),
        ),
        *(file("#", bytes(300_000), mode=0), file("é\t", mtime=5), entry("fifo", tarfile.FIFOTYPE)),
        *(symlink("s", 't a"r\\'), symlink("z", "two\nlines"), file("n" * 200, "two")),
    ]
    name = registry.add(Tiny(tar(*entries), Cmd=["a b"], User="7", Labels={"a": "b"}))
    await stores().pull(name)
    (tmp_path / "config.yaml").write_text("images: {folder: my images}")
    await in_thread(export_image, Home(tmp_path, tools.root), name, tmp_path / "out.tar")
    with tarfile.open(tmp_path / "out.tar") as archive:
        (saved,) = json.load(archive.extractfile("manifest.json"))
        config = json.load(archive.extractfile(saved["Config"]))["config"]
        with tarfile.open(fileobj=archive.extractfile(saved["Layers"][0])) as layer:
            for wanted, data in entries:
                found = layer.getmember(wanted.name)
                assert (found.type, found.linkname) == (wanted.type, wanted.linkname)
                if found.isreg():
                    fields = ("mode", "uid", "gid", "mtime")
                    assert [getattr(found, field) for field in fields] == [getattr(wanted, field) for field in fields]
                    assert layer.extractfile(found).read() == data
            link = layer.getmember("d/li\nnk")
            assert (link.mode, link.uid, link.gid) == (0o4711, 7, 8)
            assert len(layer.getmembers()) == len(entries) + 1
    assert (saved["RepoTags"], config) == ([name], {"Cmd": ["a b"], "User": "7", "Labels": {"a": "b"}})
    assert [entry.name for entry in await stores().import_file(tmp_path / "out.tar")] == [name]


async def test_a_push_logs_in_and_sends_only_what_is_missing(
    stores: Stores, registry: Registry, tools: Tools, tmp_path: Path
) -> None:
    image = await stores().pull(registry.add(Tiny(NOISE)))
    layout = export.write_layout(image, tmp_path / "layout", tools.program("unsquashfs"), compress=True)
    registry.login, target = "me:secret", names.parse(f"{registry.host}/team/app:2")
    settings = ImageSettings(mirrors={"*": "http://mirror.invalid"})
    with pytest.raises(PullError, match=r"cannot push .*401.*your login"):
        await push(layout, target, settings, print)
    (tmp_path / ".dockercfg").write_text(json.dumps({registry.host: {"username": "me", "password": "secret"}}))
    registry.faults[layout.layer.digest] = [answer(503, Retry_After="0")]
    for _ in range(2):
        await push(layout, target, settings, print)
    assert sum(seen.method == "PUT" and "digest" in seen.query for seen in registry.requests) == 3
    assert "noise" in unsquashfs(tools, await stores().pull(str(target)), "-ls")

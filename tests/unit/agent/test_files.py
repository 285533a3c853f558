"""PodVolumes, links and user tables."""

import base64
import os
import time

import pytest

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node import scratch
from hpk.agent.runtime.node.paths import Bind, disk_usage, in_mount_order, in_root, make_mount_points
from hpk.agent.runtime.users import User, find_user, groups_of
from hpk.agent.runtime.volumes import PodVolumes
from hpk.model.plan import File, Mount, Security, Volume


def files(**contents):
    return Volume(
        "v", "files", files=tuple(File(n, base64.b64encode(t.encode()).decode()) for n, t in contents.items())
    )


@pytest.fixture
def volumes(tmp_path):
    return PodVolumes(tmp_path / "disk", tmp_path / "memory", mounts=False)


async def test_an_update_swaps_all_files_at_once(volumes):
    await volumes.update((files(**{"kept": "1", "gone": "1", "deep/file": "1"}),))
    root = volumes.path("v")
    first = os.readlink(root / "..data")
    (root / "mount point").mkdir()
    await volumes.update((files(kept="2", deep="2"),))
    second = os.readlink(root / "..data")
    assert {path.name for path in root.iterdir()} == {"..data", second, "kept", "deep", "mount point"}
    assert (first != second, os.readlink(root / "kept"), (root / "deep").read_text()) == (True, "..data/kept", "2")
    await volumes.update((files(kept="2", deep="2"),))
    assert os.readlink(root / "..data") == second


async def test_a_sub_path_follows_links_only_inside_its_volume(volumes, tmp_path):
    await volumes.update((Volume("v", "empty"),))
    root = volumes.path("v")
    for name, target in (("in", "real/er"), ("out", tmp_path), ("up", ".."), ("loop", "loop")):
        (root / name).symlink_to(target)
    assert volumes.resolve(Mount("v", "/m", sub_path="in/new")).source == str(root / "real/er/new")
    assert (root / "real/er/new").stat().st_mode & 0o777 == 0o777
    for sub_path in ("out", "out/made", "up/made", "../made", "/etc", "loop/x"):
        with pytest.raises(NotReadyError, match="subPath"):
            volumes.open(Mount("v", "/m", sub_path=sub_path))
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize(
    ("kind", "name", "accepted"),
    [
        ("", "new/folder", True),
        ("Directory", "link", True),
        ("Directory", "new", False),
        ("DirectoryOrCreate", "file", False),
        ("File", "link", False),
        ("FileOrCreate", "new", True),
        ("FileOrCreate", "new/file", False),
        ("Socket", "file", False),
        ("CharDevice", "/dev/null", True),
        ("BlockDevice", "/dev/null", False),
    ],
)
async def test_host_path_types(volumes, tmp_path, kind, name, accepted):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(".")
    wanted = (Volume("v", "host", path=str(tmp_path / name), path_type=kind), Volume("other", "empty"))
    if accepted:
        await volumes.update(wanted)
        assert (tmp_path / name).exists()
    else:
        with pytest.raises(NotReadyError, match='volume "v"'):
            await volumes.update(wanted)
    assert volumes.path("other").is_dir()


async def test_a_size_limit_counts_each_file_once_and_no_links(volumes):
    await volumes.update((Volume("v", "empty", size_limit=1 << 20),))
    root = volumes.path("v")
    (root / "a").write_bytes(os.urandom(700 << 10))
    (root / "hard").hardlink_to(root / "a")
    (root / "soft").symlink_to("/usr")
    assert disk_usage(root) < 1 << 20 and not volumes.over_limit()
    (root / "b").write_bytes(os.urandom(700 << 10))
    assert 'volume "v" exceeds the limit "1Mi"' in volumes.over_limit()


def test_an_images_links_stay_in_its_root(tmp_path):
    for name, target in (("absolute", "/etc"), ("up", "../../.."), ("loop", "/loop")):
        (tmp_path / name).symlink_to(target)
    assert in_root(tmp_path, "/absolute/passwd") == in_root(tmp_path, "up/../etc/./passwd") == tmp_path / "etc/passwd"
    with pytest.raises(OSError, match="levels"):
        in_root(tmp_path, "loop")


def test_mount_points_are_made_in_the_mount_that_holds_them(tmp_path):
    for name in ("root", "outer", "inner"):
        (tmp_path / name).mkdir()
    (tmp_path / "file").touch()
    given = {"/a/b/c": "file", "a/b/": "inner", "//a": "file", "/a": "outer"}
    binds = in_mount_order([Bind(str(tmp_path / source), target) for target, source in given.items()])
    make_mount_points(binds, tmp_path / "root")
    assert [bind.target for bind in binds] == ["/a", "/a/b", "/a/b/c"]
    assert (tmp_path / "root/a").is_dir() and (tmp_path / "outer/b").is_dir() and (tmp_path / "inner/c").is_file()


@pytest.mark.parametrize(
    ("security", "image_user", "expected"),
    [
        (Security(), "", User(0, 0, "/root")),
        (Security(), "app", User(1000, 50, "/home/app")),
        (Security(), "1000:staff", User(1000, 60, "/home/app")),
        (Security(), "7:8", User(7, 8, "/")),
        (Security(uid=1000), "7:8", User(1000, 50, "/home/app")),
        (Security(uid=7), "app", User(7, 0, "/")),
        (Security(gid=9), "app:staff", User(1000, 9, "/home/app")),
    ],
)
def test_users(tmp_path, security, image_user, expected):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("junk\nroot:x:0:0::/root:/bin/sh\r\napp:x:1000:50::/home/app:/bin/sh")
    (tmp_path / "etc/group").write_text("staff:x:60:\n")
    assert find_user(tmp_path, security, image_user) == expected


def test_groups_come_from_the_image_and_the_pod(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/passwd").write_text("app:x:1000:50::/:/bin/sh\n")
    (tmp_path / "etc/group").write_text("own:x:50:app\nstaff:x:60:other,app\r\nnear:x:70:apple\nshort:x:80\n")
    assert groups_of(tmp_path, User(1000, 50, "/"), Security(groups=(7, 60))) == [50, 60, 7]
    assert groups_of(tmp_path, User(1000, 50, "/"), Security(groups=(7,), image_groups=False)) == [50, 7]
    assert groups_of(tmp_path, User(5, 0, "/"), Security()) == [0]


def test_an_unknown_user_is_named(tmp_path):
    with pytest.raises(NotReadyError, match='no user called "app"'):
        find_user(tmp_path, Security(), "app")


def test_a_sweep_takes_only_old_folders_that_nobody_holds(tmp_path):
    def left_behind(label):
        folder = tmp_path / f"hpk-pod.{label}"
        folder.mkdir()
        os.mkfifo(folder / scratch.FIFO)
        return folder

    here, long_ago = os.uname().nodename, (time.time() - 3600,) * 2
    with scratch.scratch_folder(tmp_path, "held") as held:
        old, young, elsewhere = left_behind(f"{here}.old"), left_behind(f"{here}.young"), left_behind("elsewhere.old")
        for folder in (held, old, elsewhere):
            os.utime(folder, long_ago)
        scratch.sweep(tmp_path)
        assert set(tmp_path.iterdir()) == {held, young, elsewhere}
        scratch.sweep(tmp_path, "young")
    assert set(tmp_path.iterdir()) == {elsewhere}

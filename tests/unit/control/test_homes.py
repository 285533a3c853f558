"""Moved and copied homes, and changes of settings, with real folders and no control plane."""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from hpk.backends.record import JobRecord, read_job, store_job
from hpk.base.errors import HpkError
from hpk.commands import env
from hpk.commands.down import delete_cluster
from hpk.commands.home import Home
from hpk.commands.relocate import settle_home
from hpk.config.cluster import ClusterInfo, NetworkChoice
from hpk.config.settings import Settings
from hpk.controllers import relocation as controller
from hpk.controlplane import components, host
from hpk.controlplane.changes import check_change
from hpk.controlplane.folder import cluster_id, create, read_info
from hpk.controlplane.lease import StopRequest, take
from hpk.controlplane.relocation import record_origin
from hpk.controlplane.temporary import new_folder
from hpk.model.job import Job
from hpk.state.files import remove_tree
from hpk.state.layout import ClusterFolder
from hpk.state.origin import displacement, own_ids
from hpk.state.volumes import Volumes
from hpk.tools.paths import Tools
from hpk.tools.rpath import follow_move, set_rpath
from tests.unit.control.api import MemoryApi

OLD = 'the "old" home'


def home_at(root: Path) -> Home:
    return Home(root, root / "tools")


def info_for(folder: ClusterFolder, settings: Settings) -> ClusterInfo:
    return ClusterInfo(
        id=cluster_id(folder),
        host="login",
        address="127.0.0.1",
        ports=host.free_ports(None),
        backend="slurm",
        network=NetworkChoice(mode="host", reason="", headless=True),
        settings=settings,
        tools=folder.root,
        images=folder.root,
        volumes=settings.volumes.folder or folder.volumes,
        sockets=folder.root / "hpk-control-sockets",
    )


def fill(folder: ClusterFolder, settings: Settings, *, recorded: bool = True) -> None:
    """As a stopped cluster with one volume leaves it. The first release has not `recorded` an origin."""
    create(folder)
    if recorded:
        record_origin(folder)
    info = info_for(folder, settings)
    folder.info.write_text(info.model_dump_json())
    components.coredns(folder, info)
    for name in ("ca", "link-ca", "network"):
        folder.key(name).touch()
    (Volumes(folder).create("pvc-1", info.volumes) / "file").write_text("data")


@pytest.fixture(params=[True, False], ids=["recorded", "release"])
def make(request, tmp_path):
    def make(*assignments: str) -> Home:
        home = home_at(tmp_path / OLD)
        fill(home.cluster, home.remember(assignments), recorded=request.param)
        return home

    return make


def duplicate(home: Home, *command: str, name: str = "new") -> Home:
    subprocess.run([*command, home.root, home.root.with_name(name)], check=True)
    return home_at(home.root.with_name(name))


def files(root: Path) -> dict[Path, object]:
    return {path: path.is_file() and path.read_bytes() for path in root.rglob("*")}


def volume(home: Home) -> Path:
    (path,) = Volumes(home.cluster).paths()
    return path


def delete(home: Home) -> None:
    assert delete_cluster(home.cluster, lambda _: True)
    assert not home.cluster.root.exists()


@pytest.mark.parametrize("inside", ["", "data"])
@pytest.mark.parametrize("started", [True, False])
def test_a_copy_has_its_own_id_keys_and_volumes(make, tmp_path, inside, started):
    old = make(*[f"volumes.folder={tmp_path / OLD / inside}"] * bool(inside))
    before, new = files(old.root), duplicate(old, "cp", "-a")
    if started:
        settle_home(new)
        assert cluster_id(new.cluster) == read_info(new.cluster).id != cluster_id(old.cluster)
        assert volume(new).is_relative_to(new.root) and (volume(new) / "file").exists()
        assert new.settings().volumes.folder == (new.root / inside if inside else None)
        assert not any(new.cluster.pki.iterdir()) and not displacement(new.cluster)
    delete(new)
    assert files(old.root) == before
    assert not list(new.root.rglob("pvc-1"))


def test_a_copy_forgets_the_originals_jobs(make):
    old = make()
    records = {"running": Job("running", "7.1"), "exited": Job("running", "8"), "ended": Job("ended", "9")}
    for uid, job in records.items():
        old.cluster.pod(uid).root.mkdir()
        store_job(old.cluster.pod(uid), JobRecord(job))
    old.cluster.pod("exited").exit.write_text("0")
    (old.cluster.pools / "pool.a.01234567").mkdir(parents=True)
    old.cluster.control_job.touch()
    settle_home(new := duplicate(old, "cp", "-a"))
    left = {path.name: read_job(new.cluster.pod(path.name)).alive for path in new.cluster.pods.iterdir()}
    assert left == {"exited": False, "ended": False}
    assert not new.cluster.pools.exists() and not new.cluster.control_job.exists()


@pytest.mark.parametrize("shared", ["volumes.folder", "cluster", "cluster/volumes", "hard links", "running"])
def test_a_copy_that_cannot_be_parted_is_refused_and_can_be_deleted(make, tmp_path, shared):
    old = make(*[f"volumes.folder={tmp_path / 'outside'}"] * (shared == "volumes.folder"))
    if shared.startswith("cluster"):
        (old.root / shared).symlink_to((old.root / shared).rename(tmp_path / "outside"))
    if shared == "running":
        take(old.cluster, StopRequest())
    before = files(old.root), files(tmp_path / "outside")
    new = duplicate(old, "cp", "-al" if shared == "hard links" else "-a")
    untouched = files(new.root)
    with pytest.raises(HpkError, match="is a copy of"):
        settle_home(new)
    assert files(new.root) == untouched
    delete(new)
    assert (files(old.root), files(tmp_path / "outside")) == before


def test_a_volume_outside_can_be_copied_in(make, tmp_path):
    old = make(f"volumes.folder={tmp_path / 'outside'}")
    new = duplicate(old, "cp", "-a")
    shutil.copytree(tmp_path / "outside", new.cluster.volumes)
    settle_home(new)
    assert volume(new) == new.cluster.volumes / "pvc-1"


def test_a_moved_home_keeps_its_volumes_authority_and_backups(make):
    old = make()
    first_id, new = cluster_id(old.cluster), duplicate(old, "mv")
    settle_home(new)
    assert (volume(new) / "file").exists() and new.cluster.key("ca").exists() and first_id in own_ids(new.cluster)
    settle_home(duplicate(new, "mv", name=old.root.name))
    assert volume(old) == old.cluster.volumes / "pvc-1"


def test_a_home_moved_under_its_jobs_is_refused(make):
    old = make()
    old.cluster.pod("a").root.mkdir()
    store_job(old.cluster.pod("a"), JobRecord(Job("queued", "7")))
    with pytest.raises(HpkError, match="Move it back"):
        settle_home(duplicate(old, "mv"))


def test_only_one_of_a_copy_and_its_moved_original_gets_what_lies_outside(make, tmp_path):
    old = make(f"volumes.folder={tmp_path / 'outside'}")
    copy, moved = duplicate(old, "cp", "-a"), duplicate(old, "mv", name="moved")
    settle_home(moved)
    with pytest.raises(HpkError, match="outside"):
        settle_home(copy)
    delete(copy)
    assert (volume(moved) / "file").exists()
    delete(moved)
    assert not any((tmp_path / "outside").iterdir())


def test_another_spelling_is_no_copy(make):
    old = make()
    first_id, new = cluster_id(old.cluster), duplicate(old, "mv")
    old.root.symlink_to(new.root)
    assert not displacement(new.cluster)
    record_origin(new.cluster)
    old.root.unlink()
    assert not displacement(new.cluster) and cluster_id(new.cluster) == first_id and (volume(new) / "file").exists()


def test_the_copy_of_a_temporary_cluster_is_cleared_away_alone(tmp_path):
    old = home_at(tmp_path / "old")
    fill(run := ClusterFolder(old.runs / "1-a"), Settings())
    (run.root / "hpk-control-sockets").mkdir()
    before, new = files(old.root), duplicate(old, "cp", "-a")
    os.utime(new.runs / "1-a", (0, time.time() - 3600))
    new_folder(new.runs, "2")
    assert not any(new.runs.iterdir()) and files(old.root) == before


@pytest.mark.parametrize("seed", range(20))
async def test_volumes_get_their_new_paths_whatever_fails(tmp_path, monkeypatch, seed):
    fill((old := home_at(tmp_path / "old")).cluster, Settings())
    api, dice = MemoryApi(), random.Random(seed)
    paths = {"pvc-1": volume(old), "static": old.root / "data", "elsewhere": tmp_path / "old-data"}
    for name, path in paths.items():
        path.mkdir(exist_ok=True)
        spec = {"local" if name == "static" else "hostPath": {"path": str(path)}, "claimRef": {"uid": name}}
        api.add("persistentvolumes", {"metadata": {"name": name, "finalizers": ["keep"]}, "spec": spec})
    settle_home(new := duplicate(old, "cp", "-a"))
    api.fault = lambda method, resource: dice.choice([None, None, "refused", "lost"])
    monkeypatch.setattr(controller.Backoff, "next", lambda _: 0)
    await controller.repoint_volumes(api, new.cluster)
    for name, path in (paths | {"pvc-1": volume(new), "static": new.root / "data"}).items():
        found = api.find("persistentvolumes", name)
        assert list(found["spec"].values()) == [{"path": str(path)}, {"uid": name}]
        assert found["metadata"]["finalizers"] == ["keep"] and "deletionTimestamp" not in found["metadata"]


def test_crun_follows_its_folder(tmp_path):
    tools = Tools(tmp_path / "tools")
    (tools.prefix / "lib").mkdir(parents=True)
    tools.runtime_bin.mkdir()
    tools.program("crun").write_bytes(built := b"\0/build" + b"_placehold" * 25 + b"/lib:$ORIGIN/../lib\0next\0")
    set_rpath(tools.program("crun"), tools.prefix)
    for name in ("a-much-longer-name", "b", "middling"):
        follow_move(tools := Tools(tools.root.rename(tmp_path / name)))
        program = tools.program("crun").read_bytes()
        assert program.startswith(f"\0$ORIGIN/../lib:{tools.prefix}/lib\0".encode())
        assert len(program) == len(built) and program.endswith(b"/lib:$ORIGIN/../lib\0next\0")


@pytest.mark.parametrize(
    ("assignment", "refused_without_jobs", "refused_with_jobs"),
    [
        ("node.name=x", True, True),
        ("network.service_cidr=10.9.0.0/16", True, True),
        ("cluster.apiserver_flags=--etcd_prefix /other", True, True),
        ("network.pod_cidr=10.9.0.0/16", False, True),
        ("slurm.cluster=other", False, True),
        ("node.name=HPK-kubelet", False, False),
        ("cluster.apiserver_flags=--v=2", False, False),
    ],
)
def test_changes_that_would_lose_pods(tmp_path, assignment, refused_without_jobs, refused_with_jobs):
    create((home := home_at(tmp_path)).cluster)
    previous, settings = info_for(home.cluster, Settings()), home.settings([assignment])
    for has_jobs, refused in ((lambda: False, refused_without_jobs), (lambda: True, refused_with_jobs)):
        if refused:
            with pytest.raises(HpkError, match=assignment.partition("=")[0]):
                check_change(previous, settings, "slurm", jobs_may_run=True, has_jobs=has_jobs)
        else:
            check_change(previous, settings, "slurm", jobs_may_run=True, has_jobs=has_jobs)


def test_a_tree_of_any_depth_is_removed_but_not_through_links(tmp_path):
    (kept := tmp_path / "kept").mkdir(mode=0o500)
    (top := tmp_path / "top").mkdir()
    here = os.open(top, os.O_RDONLY)
    for level in range(3000):
        os.mkdir("nested", dir_fd=here)
        os.symlink(kept, "link", dir_fd=here)
        below = os.open("nested", os.O_RDONLY, dir_fd=here)
        os.fchmod(here, (0, 0o500, 0o300, 0o700)[level % 4])
        os.close(here)
        here = below
    os.close(here)
    remove_tree(top)
    assert list(tmp_path.iterdir()) == [kept] and kept.stat().st_mode & 0o777 == 0o500


@pytest.mark.parametrize(
    ("shell", "line"),
    [
        ("/bin/bash", 'eval "$(hpk env)"'),
        ("", 'eval "$(hpk env)"'),
        ("/bin/tcsh", 'eval "`hpk env --shell tcsh`"'),
        ("/usr/bin/bsd-csh", 'eval "`hpk env --shell csh`"'),
        ("/opt/fish/bin/fish", "hpk env --shell fish | source"),
    ],
)
def test_the_suggestion_suits_the_login_shell(monkeypatch, shell, line):
    monkeypatch.setenv("SHELL", shell)
    monkeypatch.setattr(os, "getppid", os.getpid)
    assert env.suggestion() == line


def test_the_shell_that_the_user_types_in_comes_first(monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/tcsh")
    with subprocess.Popen(["bash", "-s"], stdin=subprocess.PIPE) as shell:
        monkeypatch.setattr(os, "getppid", lambda: shell.pid)
        assert env.suggestion() == 'eval "$(hpk env)"'

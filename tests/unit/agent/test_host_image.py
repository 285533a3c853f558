"""The root and the variables of a container of hpk.internal/host."""

import os
from pathlib import Path

import pytest

from hpk.agent.runtime.crun import host_image
from hpk.agent.runtime.crun.host_image import job_environment, mirror


@pytest.fixture
def node(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Path:
    """A node on which only alice's home can be written."""
    node = tmp_path / "node"
    for folder in ("etc", "home/alice/closed", "proc", "run/munge", "tmp/other", "usr/bin", "var/lib"):
        (node / folder).mkdir(parents=True)
    (node / "etc/hosts").touch()
    (node / "bin").symlink_to("usr/bin")
    (node / "var/run").symlink_to("/run")
    monkeypatch.setattr(os, "access", lambda path, _: path == node / "home/alice")
    (tmp_path / "root").mkdir()
    return node


def bound(node: Path, *mount_points: str, working_dir: str = "/") -> set[str]:
    return {bind.target for bind in mirror(node, node.with_name("root"), mount_points, working_dir)}


TOP = {"/etc", "/home", "/run", "/usr", "/var"}


@pytest.mark.parametrize("point", ["/etc/hosts", "/data/in", "/home/alice/new/in", "/tmp/x/y", "/dev/shm", "/bin"])
def test_the_top_is_enough_where_the_mount_point_exists_or_can_be_made(node: Path, point: str) -> None:
    assert bound(node, point) == TOP
    root = node.with_name("root")
    assert (os.readlink(root / "bin"), os.listdir(root / "tmp")) == ("usr/bin", [])


def test_a_missing_mount_point_rebuilds_the_folder_behind_the_link(node: Path) -> None:
    assert bound(node, "/var/run/argo") == TOP - {"/run"} | {"/run/munge"}


def test_a_missing_working_folder_does_too(node: Path) -> None:
    assert bound(node, working_dir="/usr/src/app") == TOP - {"/usr"} | {"/usr/bin"}


def test_a_mount_point_inside_a_volume_is_left_to_it(node: Path) -> None:
    assert bound(node, "/usr", "/usr/new") == TOP


def test_a_folder_of_the_users_is_never_rebuilt(node: Path) -> None:
    with pytest.raises(OSError, match="you cannot write to /home/alice/closed"):
        bound(node, "/home/alice/closed/new")


def test_a_folder_with_too_many_entries_is_refused(node: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(host_image, "MOST_ENTRIES", 10)
    for number in range(10):
        (node / f"home/user{number}").mkdir()
    with pytest.raises(OSError, match="below /home, which has more than 10 entries"):
        bound(node, "/home/jovyan")


def test_the_variables_are_the_users_and_not_the_jobs() -> None:
    kept = {"PATH": "/site/bin", "SLURM_CONF": "/s.conf", "HPK_HOME": "/h", "BASH_FUNC_module%%": "() { :; }"}
    dropped = ("SLURM_JOB_ID", "SLURM_MEM_PER_NODE", "HPK_JOB_ID", "KUBECONFIG", "https_proxy", "CUDA_VISIBLE_DEVICES")
    hidden = {"LD_LIBRARY_PATH": "/python", "HPK_LIBRARY_PATH": "/site/lib", "HPK_SITE_APPTAINER_BIND": "/opt"}
    env = job_environment(kept | dict.fromkeys(dropped, "1") | hidden | {"APPTAINER_NAME": "parent"})
    assert env == kept | {"LD_LIBRARY_PATH": "/site/lib", "APPTAINER_BIND": "/opt"}


def test_bash_is_given_the_module_command_if_the_job_lacks_it() -> None:
    assert list(job_environment({})) == ["BASH_ENV"]

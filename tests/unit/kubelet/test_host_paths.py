"""Which missing hostPaths are known before a job is submitted."""

import asyncio

import pytest

from hpk.core.podspec.sources import BlockedError
from hpk.kubelet.inputs import host_paths
from hpk.model.plan import Volume
from tests.unit.pods import container, plan_of, pod


@pytest.mark.parametrize(
    "path, kind, filesystem, missing",
    [
        ("home/no/such", "Directory", "ext4", True),
        ("home", "File", "ext4", True),
        ("home", "Directory", "ext4", False),
        ("home/no", "DirectoryOrCreate", "ext4", False),
        ("home/no", "", "ext4", False),
        ("home/link/no", "Directory", "ext4", False),
        ("elsewhere", "Directory", "ext4", False),
        ("elsewhere", "Directory", "lustre", True),
    ],
)
def test_only_a_shared_path_counts_as_missing(tmp_path, monkeypatch, path, kind, filesystem, missing):
    monkeypatch.setattr(host_paths, "filesystem_type", lambda path: filesystem)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/link").symlink_to(tmp_path / "on-the-node")
    volume = Volume("data", "host", path=str(tmp_path / path), path_type=kind)
    check = host_paths.check_host_paths([volume], [tmp_path / "home"])
    if missing:
        with pytest.raises(BlockedError, match=f'volume "data" .*{path} is not a'):
            asyncio.run(check)
    else:
        assert asyncio.run(check) is None


@pytest.mark.parametrize("given, meant", [("~/x", "/home/a/x"), ("~", "/home/a"), ("~b/x", "~b/x"), ("/~/x", "/~/x")])
def test_a_tilde_is_the_users_home(given, meant):
    main = container(volumeMounts=[{"name": "d", "mountPath": "/d"}])
    plan = plan_of(pod(main, volumes=[{"name": "d", "hostPath": {"path": given}}]), home="/home/a")
    assert plan.volumes[0].path == meant

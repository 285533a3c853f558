"""The provisioner, against an API server in memory and real folders."""

import contextlib
import random
from pathlib import Path

import pytest

from hpk.controllers.provisioner import FINALIZER, NAME, WANTED_FROM, Provisioner
from hpk.kube.api import ApiError
from hpk.state import volumes
from hpk.state.layout import ClusterFolder
from tests.unit.control.api import MemoryApi

VOLUMES = "persistentvolumes"


@pytest.fixture
def api():
    api = MemoryApi()
    for policy in ("Delete", "Retain"):
        api.add("storageclasses", {"metadata": {"name": policy}, "reclaimPolicy": policy})
    return api


@pytest.fixture
def place(tmp_path):
    return tmp_path / "volumes"


@pytest.fixture
def provisioner(api, tmp_path, place):
    return Provisioner(api, volumes.Volumes(ClusterFolder(tmp_path)), place)


def claim(uid="1", policy="Delete", meta=(), **spec):
    wanted = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "2Gi"}}}
    return {
        "metadata": {"namespace": "n", "name": f"c{uid}", "uid": uid, "annotations": {WANTED_FROM: NAME}, **dict(meta)},
        "spec": {**wanted, "storageClassName": policy, **spec},
    }


def enter(api, phase, name="pvc-1"):
    return api.change(VOLUMES, name, {"status": {"phase": phase}})


async def reclaim_all(api, provisioner):
    """Each change of a volume calls the provisioner again, and a removal takes two changes."""
    for _ in range(2):
        for volume in api.all(VOLUMES):
            await provisioner.reclaim(volume)


async def test_a_claim_gets_a_private_folder_and_a_volume_reserved_for_it(api, provisioner, place):
    await provisioner.provision(claim())
    (volume,) = api.all(VOLUMES)
    spec = volume["spec"]
    assert spec["hostPath"]["path"] == str(place / "pvc-1")
    assert (place / "pvc-1").stat().st_mode & 0o777 == 0o700
    assert spec["claimRef"].items() >= {"namespace": "n", "name": "c1", "uid": "1"}.items()
    assert (spec["capacity"], spec["accessModes"]) == ({"storage": "2Gi"}, ["ReadWriteMany"])
    assert volume["metadata"]["finalizers"] == [FINALIZER]


@pytest.mark.parametrize(
    "other",
    [
        claim(meta={"annotations": {}}),
        claim(meta={"annotations": {WANTED_FROM: "example.org/other"}}),
        claim(meta={"deletionTimestamp": "2030-01-01T00:00:00Z"}),
        claim(volumeName="given"),
    ],
)
async def test_a_claim_that_does_not_wait_for_hpk_gets_nothing(api, provisioner, place, other):
    await provisioner.provision(other)
    assert not api.writes
    assert not place.exists()


@pytest.mark.parametrize(
    "spec", [{"selector": {"matchLabels": {"a": "b"}}}, {"dataSource": {"name": "x"}}, {"volumeMode": "Block"}]
)
async def test_what_a_folder_cannot_be_is_refused_with_one_event(api, provisioner, spec):
    for _ in range(2):
        await provisioner.provision(claim(**spec))
    (message,) = api.events("ProvisioningFailed")
    assert f"spec.{next(iter(spec))}" in message
    assert not api.all(VOLUMES)


async def test_a_place_that_cannot_be_made_is_reported_and_can_be_tried_again(api, provisioner, place):
    place.touch()
    with pytest.raises(FileExistsError):
        await provisioner.provision(claim())
    assert "volumes.folder" in api.events("ProvisioningFailed")[0]
    place.unlink()
    await provisioner.provision(claim())
    assert len(api.all(VOLUMES)) == 1


@pytest.mark.parametrize("fault", ["refused", "lost"])
async def test_a_repeat_keeps_the_folder_even_if_the_place_has_changed(api, provisioner, tmp_path, place, fault):
    api.fault = lambda method, resource: method == "POST" and fault
    with pytest.raises(ApiError):
        await provisioner.provision(claim())
    (place / "pvc-1" / "data").touch()
    api.fault = lambda method, resource: None
    await Provisioner(api, volumes.Volumes(ClusterFolder(tmp_path)), tmp_path / "other").provision(claim())
    (volume,) = api.all(VOLUMES)
    assert Path(volume["spec"]["hostPath"]["path"], "data").exists()


@pytest.mark.parametrize(
    ("policy", "phase", "deleted", "volume_stays", "folder_stays"),
    [
        ("Delete", "Bound", False, True, True),
        ("Delete", "Bound", True, True, True),
        ("Delete", "Released", False, False, False),
        ("Delete", "Released", True, False, False),
        ("Retain", "Released", False, True, True),
        ("Retain", "Released", True, False, True),
    ],
)
async def test_reclaim_policies(api, provisioner, place, policy, phase, deleted, volume_stays, folder_stays):
    await provisioner.provision(claim(policy=policy))
    (place / "pvc-1" / "read-only").mkdir(mode=0o500)
    enter(api, phase)
    if deleted:
        api.delete(VOLUMES, "pvc-1")
    await reclaim_all(api, provisioner)
    assert (bool(api.all(VOLUMES)), (place / "pvc-1").exists()) == (volume_stays, folder_stays)


async def test_a_volume_that_only_looks_like_hpks_keeps_its_files(api, provisioner, place):
    (place / "pvc-1").mkdir(parents=True)
    spec = {"persistentVolumeReclaimPolicy": "Delete", "hostPath": {"path": str(place / "pvc-1")}}
    api.add(VOLUMES, {"metadata": {"name": "pvc-1", "finalizers": [FINALIZER]}, "spec": spec})
    enter(api, "Released")
    await reclaim_all(api, provisioner)
    assert (place / "pvc-1").exists()


async def test_a_volume_stays_while_its_folder_cannot_be_removed(api, provisioner, monkeypatch):
    def refuse(path):
        raise PermissionError("not yours")

    await provisioner.provision(claim())
    monkeypatch.setattr(volumes, "remove_tree", refuse)
    with pytest.raises(PermissionError):
        await provisioner.reclaim(enter(api, "Released"))
    assert api.events("VolumeFailedDelete") == ["not yours"]
    assert "deletionTimestamp" not in api.find(VOLUMES, "pvc-1")["metadata"]


@pytest.mark.parametrize("seed", range(20))
async def test_whatever_fails_and_is_repeated_only_released_folders_go(api, provisioner, tmp_path, place, seed):
    dice = random.Random(seed)
    policies = {str(uid): dice.choice(["Delete", "Retain"]) for uid in range(6)}
    released = set()
    api.fault = lambda method, resource: dice.choice([None, "refused", "lost"])
    for uid in dice.choices(list(policies), k=60):
        volume = api.find(VOLUMES, f"pvc-{uid}")
        with contextlib.suppress(ApiError):
            if volume and dice.random() < 0.15:
                released.add(uid)
                enter(api, "Released", f"pvc-{uid}")
            elif volume and dice.random() < 0.7:
                await provisioner.reclaim(volume)
            elif uid not in released:
                await provisioner.provision(claim(uid, policies[uid]))
        if volume and (uid not in released or policies[uid] == "Retain"):
            assert (place / f"pvc-{uid}").is_dir()
    api.fault = lambda method, resource: None
    for uid in policies.keys() - released:
        await provisioner.provision(claim(uid, policies[uid]))
    await reclaim_all(api, provisioner)
    kept = {f"pvc-{uid}" for uid, policy in policies.items() if uid not in released or policy == "Retain"}
    assert {volume["metadata"]["name"] for volume in api.all(VOLUMES)} == kept
    assert {path.name for path in place.iterdir()} == kept
    assert {path.name for path in volumes.Volumes(ClusterFolder(tmp_path)).paths()} == kept

"""The controllers' pure decisions, and the exit status of `hpk run`."""

from pathlib import Path
from typing import Any

import pytest

from hpk.base.records import Json
from hpk.commands.outcome import exit_status
from hpk.controllers.admission import make_headless, protect_volume
from hpk.controllers.placement import best_volume, objection
from hpk.state.layout import ClusterFolder
from hpk.state.volumes import Volumes, remove_cluster

NODE: Json = {"metadata": {"name": "node", "labels": {"zone": "a", "cores": "8"}}, "spec": {}}


def requiring(*terms: Json) -> Json:
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": list(terms)}}
    return {"affinity": {"nodeAffinity": required}}


def term(key: str, operator: str, *values: str, kind: str = "matchExpressions") -> Json:
    return {kind: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "fits"),
    [
        ({}, True),
        ({"nodeSelector": {"zone": "a"}}, True),
        ({"nodeSelector": {"zone": "b"}}, False),
        (requiring(term("zone", "In", "b"), term("zone", "Exists")), True),
        (requiring(term("zone", "NotIn", "a")), False),
        (requiring(term("other", "NotIn", "a")), True),
        (requiring(term("zone", "DoesNotExist")), False),
        (requiring(term("cores", "Gt", "4")), True),
        (requiring(term("zone", "Lt", "4")), False),
        (requiring(term("metadata.name", "In", "node", kind="matchFields")), True),
        (requiring({}), False),
    ],
)
def test_selectors(spec: Json, fits: bool) -> None:
    assert (not objection({"spec": spec}, NODE)) == fits


@pytest.mark.parametrize(
    ("toleration", "fits"),
    [
        ({"operator": "Exists"}, True),
        ({"key": "k", "value": "v"}, True),
        ({"key": "k", "value": "w"}, False),
        ({"key": "k", "operator": "Exists", "effect": "NoExecute"}, False),
    ],
)
def test_taints(toleration: Json, fits: bool) -> None:
    node = NODE | {"spec": {"taints": [{"key": "k", "value": "v", "effect": "NoSchedule"}]}}
    assert (not objection({"spec": {"tolerations": [toleration]}}, node)) == fits


def test_a_claim_takes_the_smallest_free_volume_that_serves() -> None:
    def volume(size: str, **spec: Any) -> Json:
        return {"metadata": {}, "spec": {"capacity": {"storage": size}, "accessModes": ["ReadWriteOnce"], **spec}}

    wanted = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    claim = {"metadata": {"namespace": "n", "name": "c", "uid": "u"}, "spec": wanted}
    unfit = [
        volume("1G"),
        volume("1Gi", storageClassName="other"),
        volume("1Gi", claimRef={"namespace": "n", "name": "c", "uid": "an earlier one"}),
        volume("1Gi", nodeAffinity={"required": {"nodeSelectorTerms": [term("zone", "In", "b")]}}),
    ]
    reserved = volume("9Gi", claimRef={"namespace": "n", "name": "c"})
    assert best_volume(claim, unfit, NODE) is None
    assert best_volume(claim, [*unfit, volume("3Gi"), volume("2Gi")], NODE) == volume("2Gi")
    assert best_volume(claim, [volume("2Gi"), reserved], NODE) == reserved


def test_headless_services() -> None:
    patch, warnings = make_headless({"spec": {"type": "NodePort", "ports": [{"port": 80, "nodePort": 30000}]}}, None)
    assert patch["spec"] == {"clusterIP": "None", "clusterIPs": ["None"], "type": "ClusterIP", "ports": [{"port": 80}]}
    assert len(warnings) == 1
    assert "targetPort web" in make_headless({"spec": {"ports": [{"port": 80, "targetPort": "web"}]}}, None)[1][0]
    assert make_headless({"spec": {"type": "ExternalName"}}, None) == ({}, [])
    with_address = {"spec": {"clusterIP": "10.96.0.5"}}
    assert make_headless(with_address, with_address) == ({}, [])


def test_a_static_volume_is_never_recycled() -> None:
    patch, _ = protect_volume({"spec": {"persistentVolumeReclaimPolicy": "Recycle"}})
    assert patch == {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}


def test_only_hpks_own_folders_are_removed(tmp_path: Path) -> None:
    folder, place, precious = ClusterFolder(tmp_path / "cluster"), tmp_path / "shared", tmp_path / "precious"
    for path in (folder.root, place / "pvc-foreign", precious / "file"):
        path.mkdir(parents=True)
    volumes = Volumes(folder)
    swapped = volumes.create("pvc-swapped", place)
    swapped.rmdir()
    swapped.symlink_to(precious)
    (volumes.create("pvc-ours", place) / "link").symlink_to(precious)
    volumes.remove("pvc-foreign")
    remove_cluster(folder)
    assert [path.name for path in place.iterdir()] == ["pvc-foreign"]
    assert (precious / "file").exists()


@pytest.mark.parametrize(("phase", "code", "status"), [("Succeeded", 0, 0), ("Failed", 7, 7), ("Failed", 0, 1)])
def test_a_sidecars_exit_code_is_not_the_pods(phase: str, code: int, status: int) -> None:
    pod = {
        "spec": {"initContainers": [{"name": "side", "restartPolicy": "Always"}]},
        "status": {
            "phase": phase,
            "initContainerStatuses": [{"name": "side", "state": {"terminated": {"exitCode": 143}}}],
            "containerStatuses": [{"name": "main", "state": {"terminated": {"exitCode": code}}}],
        },
    }
    assert exit_status(pod) == status

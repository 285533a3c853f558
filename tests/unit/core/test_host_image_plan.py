"""Which containers get the image hpk.internal/host."""

import pytest

from hpk.base.records import Json
from hpk.core.podspec.host_image import Account, host_images, host_warnings
from hpk.core.podspec.pod import plan_pod
from hpk.core.podspec.sources import Sources
from hpk.model.cause import Cause
from hpk.model.plan import HOST_IMAGE, is_host_image

ALICE = Account("alice", 1001, 100, "/home/alice")


def pod_with(**spec: object) -> Json:
    metadata = {"uid": "u", "name": "p", "namespace": "default"}
    return {"metadata": metadata, "spec": {"containers": [{"name": "main", "image": HOST_IMAGE}], **spec}}


@pytest.mark.parametrize("name", [HOST_IMAGE, "hpk.internal/host:4.1", " docker://HPK.internal/host:latest\r\n"])
def test_its_spellings(name: str) -> None:
    assert is_host_image(name)


@pytest.mark.parametrize("name", ["host", "hpk.internal/hosts", "hpk.internal/host/x", "quay.io/hpk.internal/host"])
def test_other_names(name: str) -> None:
    assert not is_host_image(name)


def test_it_runs_as_the_user_whatever_the_pod_says() -> None:
    pod = pod_with(securityContext={"runAsUser": 0, "runAsGroup": 100, "runAsNonRoot": True})
    plan = plan_pod(pod, Sources(images=host_images(pod, ALICE, {})), None)
    (main,) = plan.containers
    assert main.image
    assert (main.blocked, main.security.uid, main.security.gid, main.image.user) == (None, None, None, "1001:100")
    assert (main.working_dir, main.env["HOME"], "PATH" in main.env) == ("/home/alice", "/home/alice", False)
    assert not plan.image_files()
    assert [each.message.split()[0] for each in host_warnings(pod, ALICE)] == ["runAsUser"]


def test_each_obstacle_is_named() -> None:
    pod = pod_with(volumes=[{"name": "node", "image": {"reference": HOST_IMAGE}}])
    pod["spec"]["containers"][0]["volumeMounts"] = [{"name": "node", "mountPath": "/node"}]
    found = {
        "cannot be a volume": host_images(pod, ALICE, {})["volume:node"],
        "enforce=baseline": host_images(pod, ALICE, {"pod-security.kubernetes.io/enforce": "baseline"})["main"],
        "cannot run as ranks": host_images(pod, ALICE, {}, ranks="main")["main"],
        "many users": host_images(pod, ALICE, {}, many_users=True)["main"],
    }
    for words, cause in found.items():
        assert isinstance(cause, Cause) and words in cause.message

import base64

import pytest

from hpk.core.podspec.ownership import USERS, wants_many_users
from hpk.core.podspec.sources import token_key
from hpk.model.cause import RefusedError
from tests.unit.pods import container, plan_of, pod

MOUNTS = [{"name": "v", "mountPath": "/v"}]


def pem(label):
    return f"-----BEGIN {label}-----\ntext\n-----END {label}-----\n"


def secret_mode(text, mode, context, *, many=False):
    volumes = [{"name": "v", "secret": {"secretName": "s", "defaultMode": mode}}]
    manifest = pod(container(volumeMounts=MOUNTS), volumes=volumes, securityContext=context)
    objects = {("secrets", "s"): {"data": {"key": base64.b64encode(text.encode()).decode()}}}
    return plan_of(manifest, objects=objects, many_users=many).volumes[0].files[0].mode


@pytest.mark.parametrize("kind", ["", "RSA ", "EC ", "OPENSSH ", "ENCRYPTED "])
@pytest.mark.parametrize(("mode", "closed"), [(0o644, 0o600), (0o640, 0o600), (0o440, 0o400), (0o040, 0o400)])
def test_a_private_key_is_its_owners_alone_unless_there_are_many_users(kind, mode, closed):
    text = pem("CERTIFICATE") + pem(f"{kind}PRIVATE KEY")
    assert secret_mode(text, mode, {}) == secret_mode(text, mode, {"fsGroup": 7}) == closed
    assert secret_mode(text, mode, {}, many=True) == mode


@pytest.mark.parametrize("text", [pem("CERTIFICATE"), pem("PUBLIC KEY"), "a PRIVATE KEY"])
def test_other_files_keep_their_modes_and_open_to_an_fs_group(text):
    assert secret_mode(text, 0o644, {}) == 0o644
    assert secret_mode(text, 0o400, {"fsGroup": 0}) == 0o440


@pytest.mark.parametrize(
    ("context", "second", "expected"),
    [
        ({}, {}, (0o644, 0)),
        ({"runAsUser": 5}, {}, (0o600, 5)),
        ({"runAsUser": 5}, {"runAsUser": 6}, (0o644, 0)),
        ({}, {"runAsUser": 6}, (0o644, 0)),
        ({"fsGroup": 7}, {}, (0o640, 0)),
        ({"runAsUser": 5, "fsGroup": 7}, {}, (0o640, 5)),
    ],
)
def test_a_token_has_the_mode_and_owner_that_a_kubelet_gives_it(context, second, expected):
    token = {"path": "token"}
    volumes = [{"name": "v", "projected": {"sources": [{"serviceAccountToken": token}]}}]
    containers = container(volumeMounts=MOUNTS), container("second", securityContext=second)
    plan = plan_of(pod(*containers, volumes=volumes, securityContext=context), tokens={token_key(token): "t"})
    assert [(file.mode, file.owner) for file in plan.volumes[0].files] == [expected]


@pytest.mark.parametrize("typed", ["many", " Many\r\n", "\ufeffMANY", '"many"'])
def test_the_pod_overrides_its_namespace_which_overrides_the_setting(typed):
    assert wants_many_users(pod(metadata={"annotations": {USERS: typed}}), {USERS: "one"}, "one")
    assert wants_many_users(pod(), {USERS: typed}, "one") and wants_many_users(pod(), {}, "many")
    assert not wants_many_users(pod(metadata={"annotations": {USERS: "one"}}), {USERS: typed}, "many")


def test_another_value_is_refused():
    with pytest.raises(RefusedError, match="'several'; it must be one or many"):
        wants_many_users(pod(), {USERS: "several"}, "one")

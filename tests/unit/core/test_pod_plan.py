import base64
import dataclasses
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.units import parse_quantity
from hpk.core.podspec.downward import field_value
from hpk.core.podspec.env import expand
from hpk.core.podspec.pod import can_begin
from hpk.core.podspec.sources import BlockedError, references
from hpk.core.podspec.support import check_supported, support_warnings
from hpk.model.cause import Cause, RefusedError
from hpk.model.plan import POD_IP
from tests.unit.pods import IMAGE, container, plan_of, pod

SETTINGS = {("configmaps", "settings"): {"data": {"a": "A"}, "binaryData": {"b": "AP8="}}}


def mounting(volume, **mount):
    return pod(container(volumeMounts=[{"name": "v", "mountPath": "/v", **mount}]), volumes=[{"name": "v", **volume}])


@pytest.mark.parametrize(
    ("text", "value"),
    [("250m", Fraction(1, 4)), ("64Mi", 64 << 20), ("1.5G", 15 * 10**8), ("12e3", 12000), ("1E", 10**18), (".5", 0.5)],
)
def test_quantities(text, value):
    assert parse_quantity(text) == value


def test_a_huge_quantity_is_capped_as_kubernetes_caps_it():
    assert parse_quantity("1e999") == parse_quantity("9Ei") == -parse_quantity("-1e30") == 2**63 - 1


@given(st.text(max_size=8))
def test_any_text_is_a_quantity_or_a_value_error(text):
    try:
        assert isinstance(parse_quantity(text), Fraction)
    except ValueError as error:
        assert "not a quantity" in str(error)


@given(st.text("$()Aab"))
def test_doubling_each_dollar_protects_any_text(text):
    assert expand(text.replace("$", "$$"), {"A": "x", "": "y"}) == text


@given(st.text("$()Aab"))
def test_a_value_is_not_expanded_again(value):
    assert expand("<$(A)>", {"A": value, "a": "x"}) == f"<{value}>"


def test_the_images_variables_take_no_part_in_expansion():
    image = dataclasses.replace(IMAGE, env=("A=image", "PATH=/app"), entrypoint=("$(B)",))
    main = plan_of(pod(container(args=["$(A)", "$(B)"], env=[{"name": "B", "value": "pod"}])), image).containers[0]
    assert main.argv == ("$(B)", "$(A)", "pod")
    assert (main.env["A"], main.env["PATH"]) == ("image", "/app")


def test_the_pods_address_is_left_for_the_agent():
    env = [{"name": "IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}]
    assert plan_of(pod(container(env=env, args=["$(IP):80"]))).containers[0].argv == (f"{POD_IP}:80",)


def test_a_pods_own_variables_beat_the_settings():
    manifest = pod(container(env=[{"name": "A", "value": "pod"}]))
    env = plan_of(manifest, extra_env={"A": "site", "B": "site"}).containers[0].env
    assert (env["A"], env["B"]) == ("pod", "site")


def test_a_missing_limit_reads_as_the_jobs_share():
    env = [{"name": "N", "valueFrom": {"resourceFieldRef": {"resource": "limits.cpu", "divisor": "0"}}}]
    assert plan_of(pod(container(env=env)), allocation={"cpu": 4}).containers[0].env["N"] == "4"


def test_annotations_are_quoted_as_go_does():
    manifest = pod(metadata={"annotations": {"b": 'x"\n\x01é', "a": ""}})
    assert field_value(manifest, "metadata.annotations") == 'a=""\nb="x\\"\\n\\x01é"'


@pytest.mark.parametrize(
    ("fields", "user", "message"),
    [
        ({"env": [{"name": "A", "value": "a\0b"}]}, "", "NUL"),
        ({"args": [POD_IP]}, "", "NUL"),
        ({"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "settings", "key": "z"}}}]}, "", "key z"),
        ({"envFrom": [{"secretRef": {"name": "absent"}}]}, "", 'secret "absent" not found'),
        ({"securityContext": {"runAsNonRoot": True}}, "0:5", "will run as root"),
        ({"securityContext": {"runAsNonRoot": True}}, "app", "non-numeric"),
        ({"securityContext": {"runAsNonRoot": True, "runAsUser": 0}}, "5", "non-root policy"),
    ],
)
def test_a_container_that_cannot_be_configured_waits_and_holds_no_job(fields, user, message):
    plan = plan_of(pod(container(**fields)), dataclasses.replace(IMAGE, user=user), objects=SETTINGS)
    assert plan.containers[0].blocked.reason == "CreateContainerConfigError"
    assert message in plan.containers[0].blocked.message
    assert not can_begin(plan)


@pytest.mark.parametrize("expression", ["$(UNSET)", "$(EMPTY)/a", "$(UP)/a", "$(ROOT)"])
def test_a_sub_path_cannot_be_empty_or_leave_its_volume(expression):
    manifest = mounting({"emptyDir": {}}, subPathExpr=expression)
    values = {"EMPTY": "", "UP": "a/../..", "ROOT": "/etc"}
    manifest["spec"]["containers"][0]["env"] = [{"name": name, "value": value} for name, value in values.items()]
    assert "subPath" in plan_of(manifest).containers[0].blocked.message


def test_a_volume_keeps_its_files_when_its_source_goes():
    manifest = mounting({"configMap": {"name": "settings", "defaultMode": 0o400}})
    plan = plan_of(manifest, objects=SETTINGS)
    files = [(file.path, base64.b64decode(file.data), file.mode) for file in plan.volumes[0].files]
    assert files == [("a", b"A", 0o400), ("b", b"\0\xff", 0o400)]
    assert plan.containers[0].mounts[0].read_only
    assert plan_of(manifest, previous=plan).volumes == plan.volumes
    with pytest.raises(BlockedError, match='configmap "settings" not found'):
        plan_of(manifest)


@pytest.mark.parametrize(
    ("owner", "volume", "message"),
    [
        ("other", {"spec": {"local": {"path": "/a"}}}, "not created for this pod"),
        ("uid", None, "not bound"),
        ("uid", {"metadata": {"name": "pv"}, "spec": {"nfs": {}}}, "is nfs"),
        ("uid", {"spec": {"volumeMode": "Block"}}, "Block"),
    ],
)
def test_claims_that_cannot_be_mounted(owner, volume, message):
    claims = {"p-v": ({"metadata": {"name": "p-v", "ownerReferences": [{"uid": owner}]}}, volume)}
    with pytest.raises(BlockedError, match=message):
        plan_of(mounting({"ephemeral": {}}), claims=claims)


def test_every_source_is_found_but_those_of_unmounted_volumes():
    manifest = mounting({"projected": {"sources": [{"secret": {"name": "a"}}, {"configMap": {"name": "b"}}]}})
    manifest["spec"]["volumes"].append({"name": "unused", "secret": {"secretName": "c"}})
    manifest["spec"]["imagePullSecrets"] = [{"name": "d"}]
    manifest["spec"]["containers"][0]["envFrom"] = [{"prefix": "X", "configMapRef": {"name": "e"}}]
    assert references(manifest) == {("secrets", "a"), ("configmaps", "b"), ("secrets", "d"), ("configmaps", "e")}


def test_a_job_is_worth_asking_for_only_if_its_first_container_can_start():
    plan = plan_of(pod(container("a"), container("b"), initContainers=[container("init")]))

    def blocking(*names):
        blocked = [dataclasses.replace(c, blocked=Cause("X")) if c.name in names else c for c in plan.containers]
        return dataclasses.replace(plan, containers=tuple(blocked))

    assert can_begin(blocking("a", "b"))
    assert not can_begin(blocking("init"))


def test_restart_counts_go_on_after_the_cluster_was_stopped():
    status = {"containerStatuses": [{"name": "main", "restartCount": 2, "lastState": {"terminated": {}}}]}
    plan = plan_of(pod(status=status))
    assert plan.containers[0].first_attempt == 3
    assert plan_of(pod(), previous=plan).containers[0].first_attempt == 3


@pytest.mark.parametrize(
    ("manifest", "joined", "field"),
    [
        (mounting({"nfs": {}}), False, r"volumes\[v\].nfs"),
        (mounting({"emptyDir": {"medium": "HugePages"}}), False, "medium"),
        (mounting({"persistentVolumeClaim": {"claimName": "c"}}), True, "persistentVolumeClaim"),
        (pod(container(volumeDevices=[{}])), False, "volumeDevices"),
        (pod(resourceClaims=[{}]), False, "resourceClaims"),
        (pod(metadata={"ownerReferences": [{"kind": "DaemonSet"}]}), True, "DaemonSet"),
    ],
)
def test_a_refusal_names_the_field(manifest, joined, field):
    with pytest.raises(RefusedError, match=field):
        check_supported(manifest, joined=joined)


def test_a_warning_names_each_field_that_is_ignored():
    manifest = pod(container(ports=[{"hostPort": 80}], securityContext={"privileged": True}), hostPID=True)
    fields = [warning.message.split()[0] for warning in support_warnings(manifest, joined=False)]
    assert fields == ["spec.hostPID", "containers[main].securityContext.privileged", "containers[main].ports.hostPort"]
    harmless = {"fsGroup": 5, "seccompProfile": {"type": "RuntimeDefault"}}
    assert support_warnings(pod(securityContext=harmless), joined=False) == []


def test_a_joined_cluster_warns_of_tolerations_that_run_out():
    limited = [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}]
    assert [cause.reason for cause in support_warnings(pod(tolerations=limited), joined=True)] == ["MissingToleration"]
    assert support_warnings(pod(tolerations=[{"operator": "Exists"}]), joined=True) == []


def test_a_key_that_is_not_text_blocks_its_container():
    secrets = {("secrets", "s"): {"data": {"store": base64.b64encode(b"\xff").decode()}}}
    (planned,) = plan_of(pod(container(envFrom=[{"secretRef": {"name": "s"}}])), objects=secrets).containers
    assert "key store is not UTF-8" in planned.blocked.message


def test_a_range_of_groups_that_may_ping_does_not_stop_a_pod():
    sysctls = {"net.ipv4.ping_group_range": "0 2147483647", "net.core.somaxconn": "1024"}
    manifest = pod(securityContext={"sysctls": [{"name": name, "value": value} for name, value in sysctls.items()]})
    assert plan_of(manifest).sysctls == {"net.core.somaxconn": "1024"}


def test_a_nodes_whole_root_is_refused_by_name():
    with pytest.raises(RefusedError, match=r"volumes\[v\]\.hostPath\.path"):
        check_supported(mounting({"hostPath": {"path": "/"}}), joined=False)


@pytest.mark.parametrize(("limit", "own", "size"), [("8Mi", 0, 8 << 20), ("8Mi", "1Mi", 1 << 20), (0, 0, None)])
def test_a_memory_volume_is_no_larger_than_its_pods_limit(limit, own, size):
    manifest = mounting({"emptyDir": {"medium": "Memory", "sizeLimit": own}})
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"memory": limit}}
    assert plan_of(manifest).volumes[0].size_limit == size

"""Pods of the shape that Argo Workflows makes, with a shell script as argoexec, so that CI needs no Argo.

The script keeps to the files and the order of Argo 4.1's emissary (cmd/argoexec/commands/emissary.go).
"""

import hashlib
import json
from pathlib import Path

import pytest

from hpk.base.records import Json
from tests.harness.cluster import BUSYBOX, Cluster, pod_manifest
from tests.harness.waiting import eventually
from tests.images import tiny

LINKED = "linked:1"

# As long as Argo lets a template be, with what a shell or Kubernetes might mangle.
TEMPLATE = json.dumps({"source": "'\"\\ `id` $HOME ${x} $(UNSET) é\n" * 3000}, ensure_ascii=False).encode()
TEMPLATE = TEMPLATE.ljust(128 * 1024 - len("ARGO_TEMPLATE=") - 1).decode()
SET_TEMPLATE = json.dumps(
    {"containerSet": {"containers": [{"name": "prepare"}, {"name": "main", "dependencies": ["prepare"]}]}}
)
# Rank 1 ends when outputs have been collected, which would be too soon, or else well after rank 0.
LATE = """
[ $SLURM_PROCID = 0 ] || {
    until [ -s /out/done ]; do sleep 0.2; done
    for i in 1 2 3; do [ -e /out/.collected ] || sleep 1; done
}
echo rank$SLURM_PROCID | tee /tmp/parameter >>/out/done
"""
AFTER_THE_RANKS_BEGIN = "until grep -q main /var/run/argo/emissaries; do sleep 0.2; done; sleep 3"

ARGOEXEC = """\
#!/bin/sh
argo=/var/run/argo
case $1 in
init)
    cp -L "$0" $argo/argoexec && chmod 555 $argo/argoexec
    printf %s "$ARGO_TEMPLATE" >$argo/template
    echo input >/argo/inputs/artifacts/file
    mkdir /argo/inputs/artifacts/folder && echo nested >/argo/inputs/artifacts/folder/file
    echo "$ARGO_POD_UID" >/tmp/private ;;
emissary)
    shift 3
    own=$argo/ctr/$ARGO_CONTAINER_NAME code=64
    trap 'printf $code >$own/exitcode' EXIT
    mkdir -p $own
    echo $ARGO_CONTAINER_NAME >>$argo/emissaries
    trap 'exit 143' TERM
    for other in $(grep -o "$ARGO_CONTAINER_NAME.,..dependencies[^]]*" $argo/template | cut -d'"' -f5); do
        mkdir -p $argo/ctr/$other
        until [ -s $argo/ctr/$other/exitcode ]; do sleep 0.3; done
        code=$(cat $argo/ctr/$other/exitcode)
        [ $code = 0 ] || exit 64
    done
    "$@" >>$own/stdout &
    trap 'kill $!' TERM
    wait $!; code=$?
    # Outputs that lie in a volume are left there, for `wait` to read.
    if [ $ARGO_CONTAINER_NAME = main ] && [ -e /tmp/parameter ]; then
        mkdir -p $argo/outputs/parameters/tmp && cp /tmp/parameter $argo/outputs/parameters/tmp
    fi
    exit $code ;;
wait)
    trap 'exit 143' TERM
    mkdir -p $argo/ctr/main
    until [ -e $argo/ctr/main/exitcode ]; do sleep 0.3; done
    collected=$(cat /mainctrfs/out/* $argo/outputs/parameters/tmp/* 2>/dev/null)
    touch /mainctrfs/out/.collected
    [ -s /var/run/secrets/kubernetes.io/serviceaccount/token ] && [ ! -e /tmp/private ] || exit 1
    nc kubernetes.default 443 -e true || exit 2  # artifacts go to a Service, beside ranks too
    md5sum <$argo/template | cut -d' ' -f1
    grep main $argo/emissaries
    cat $argo/ctr/main/stdout /mainctrfs/in/file /mainctrfs/in/folder/file 2>/dev/null
    echo "code=$(cat $argo/ctr/main/exitcode)" $collected ;;
kill) kill "-$2" "$3" ;;
esac
"""


def argo_pod(name: str, script: str, ranks: int = 1, *, prepare: str = "") -> Json:
    """With `prepare`, a container set whose main container depends on one that runs that script."""

    def mount(volume: str, path: str, sub_path: str = "") -> Json:
        return {"name": volume, "mountPath": path, "subPath": sub_path}

    def container(role: str, command: list[str], *mounts: Json) -> Json:
        return {
            "name": role,
            "image": LINKED if role == "main" else BUSYBOX,
            "command": command,
            "env": [
                {"name": "ARGO_POD_UID", "valueFrom": {"fieldRef": {"fieldPath": "metadata.uid"}}},
                {"name": "ARGO_CONTAINER_NAME", "value": role},
            ],
            "volumeMounts": [mount("var-run-argo", "/var/run/argo"), *mounts],
        }

    def executor(role: str, index: str, *mounts: Json) -> Json:
        own = mount("program", "/usr/local/bin"), mount("tmp-dir-argo", "/tmp", index)
        hardened = {
            "runAsUser": 8737,
            "runAsNonRoot": True,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        }
        return container(role, ["argoexec", role], *own, *mounts) | {"securityContext": hardened}

    def inputs(prefix: str) -> list[Json]:
        artifacts = (mount("input-artifacts", f"{prefix}/in/{artifact}", artifact) for artifact in ("file", "folder"))
        return [*artifacts, mount("out", f"{prefix}/out")]

    init = executor("init", "1", mount("input-artifacts", "/argo/inputs/artifacts"))
    init["env"].append({"name": "ARGO_TEMPLATE", "value": SET_TEMPLATE if prepare else TEMPLATE})
    emissary = ["/var/run/argo/argoexec", "emissary", "--loglevel=info", "--"]
    return pod_manifest(
        name,
        annotations={
            "kubectl.kubernetes.io/default-container": "main",
            "slurm-job.hpk.io/flags": f"--ntasks={ranks} --nodes={min(ranks, 2)}",
        },
        initContainers=[init],
        containers=[
            executor("wait", "0", *inputs("/mainctrfs")),
            container("main", [*emissary, "sh", "-ec", script], *inputs("")),
            *([container("prepare", [*emissary, "sh", "-ec", prepare], *inputs(""))] if prepare else []),
        ],
        volumes=[
            {"name": "program", "configMap": {"name": "argoexec", "defaultMode": 0o555}},
            *(
                {"name": volume, "emptyDir": {}}
                for volume in ("var-run-argo", "tmp-dir-argo", "input-artifacts", "out")
            ),
        ],
    )


def linked_image() -> bytes:
    """Busybox with /var/run as a link, as Debian and Alpine have it, so that Argo's mounts lie behind one."""
    programs = ("sh", "cat", "cp", "cut", "grep", "mkdir", "sleep", "tee")
    layer = tiny.tar(
        *map(tiny.folder, ("bin", "etc", "run", "tmp", "var")),
        tiny.symlink("var/run", "/run"),
        tiny.file("bin/busybox", Path("/bin/busybox").read_bytes(), mode=0o755),
        *(tiny.symlink(f"bin/{name}", "busybox") for name in programs),
    )
    return tiny.Tiny(layer).docker_archive([LINKED])


@pytest.fixture(scope="module")
def replay(module_cluster: Cluster) -> Cluster:
    """Starts all the pods at once."""
    module_cluster.hpk("image", "import", module_cluster.put("linked.tar", linked_image()))
    objects = f"/api/v1/namespaces/{module_cluster.namespace}"
    program = {"metadata": {"name": "argoexec"}, "data": {"argoexec": ARGOEXEC}}
    module_cluster.api(f"{objects}/configmaps", "POST", program)
    for pod in (
        argo_pod("step-1", "cat /in/file /in/folder/file"),
        argo_pod("step-3", "cat /in/file /in/folder/file", ranks=3),
        argo_pod("failing", "echo why >/dev/termination-log; exit 7"),
        argo_pod("late", LATE, ranks=2),
        argo_pod("late-failing", LATE + "exit $((SLURM_PROCID * 7))", ranks=2),
        argo_pod("set", "cat /out/input >&2", ranks=2, prepare=f"{AFTER_THE_RANKS_BEGIN}; echo ready >/out/input"),
        argo_pod("set-failing", "echo ran >&2", ranks=2, prepare=f"{AFTER_THE_RANKS_BEGIN}; exit 3"),
        argo_pod("stopped-1", "echo working >&2; exec sleep 3600"),
        argo_pod("stopped-2", "echo working >&2; exec sleep 3600", ranks=2),
    ):
        module_cluster.api(f"{objects}/pods", "POST", pod)
    return module_cluster


def ends(pod: Json) -> dict[str, Json]:
    return {status["name"]: status["state"]["terminated"] for status in pod["status"]["containerStatuses"]}


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_step_gives_one_result(replay: Cluster, ranks: int) -> None:
    replay.wait_phase(f"step-{ranks}", "Succeeded")
    collected = replay.logs(f"step-{ranks}", "-c", "wait").split()
    assert collected == [hashlib.md5(TEMPLATE.encode()).hexdigest(), "main", *["input", "nested"] * 2, "code=0"]
    assert replay.logs(f"step-{ranks}").count("nested") == ranks - 1  # the other ranks ran, without an emissary


@pytest.mark.parametrize(("name", "phase", "code"), [("late", "Succeeded", 0), ("late-failing", "Failed", 7)])
def test_outputs_are_collected_after_the_last_rank(replay: Cluster, name: str, phase: str, code: int) -> None:
    assert ends(replay.wait_phase(name, phase))["main"]["exitCode"] == code
    assert replay.logs(name, "-c", "wait").splitlines()[-1] == f"code={code} rank0 rank1 rank0"


def test_all_ranks_wait_for_their_containers_dependency(replay: Cluster) -> None:
    replay.wait_phase("set", "Succeeded")
    assert replay.logs("set").split().count("ready") == 2


def test_no_rank_runs_after_a_failed_dependency(replay: Cluster) -> None:
    assert ends(replay.wait_phase("set-failing", "Failed"))["main"]["exitCode"] == 64
    assert "ran" not in replay.logs("set-failing").split()


def test_a_failed_step_leaves_the_verdict_to_its_containers(replay: Cluster) -> None:
    pod = replay.wait_phase("failing", "Failed")
    assert not pod["status"].get("message")
    assert (ends(pod)["main"]["exitCode"], ends(pod)["main"]["message"]) == (7, "why\n")
    assert ends(pod)["wait"]["exitCode"] == 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_step_is_stopped_through_exec(replay: Cluster, ranks: int) -> None:
    name, spdy = f"stopped-{ranks}", {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"}
    replay.wait_phase(name, "Running")
    eventually(lambda: replay.logs(name).count("working") == ranks)
    replay.kubectl("exec", name, "--", "/var/run/argo/argoexec", "kill", "15", "1", env=spdy, check=False)
    pod = replay.wait_phase(name, "Failed")
    assert not pod["status"].get("message") and ends(pod)["main"]["exitCode"] == 143

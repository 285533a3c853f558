"""What containers get, beyond the parity cases. All the pods start together, and each test looks at one."""

import pytest

from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.waiting import eventually
from tests.images import stock

LARGEST = "é" + "x" * ((128 << 10) - len("LARGEST=\0") - 2)
HUNGRY = "dd if=/dev/zero of=/dev/null bs=400M count=1 2>/dev/null"


def busybox(name, script, **fields):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-ec", script], **fields}


def at(volume, path="/v", **fields):
    return [{"name": volume, "mountPath": path, **fields}]


def limited(name, script):
    return busybox(name, script, resources={"limits": {"memory": "64Mi"}})


def scripted(host):
    status = "grep -E 'CapEff|NoNewPrivs' /proc/self/status"
    strict = {"capabilities": {"drop": ["ALL"], "add": ["KILL"]}, "allowPrivilegeEscalation": False}
    awkward = [{"name": "LARGEST", "value": LARGEST}, {"name": "a.b-c", "value": "1"}]
    user = {"runAsUser": 1234, "runAsGroup": 5678}
    containers = [
        busybox("default", f"{status}; chown 5:5 /etc"),
        busybox("strict", f"{status}; ! chown 5:5 /etc 2>/dev/null", securityContext=strict),
        busybox("user", f"{status}; touch /v/made; httpd -p 80", securityContext=user, volumeMounts=at("host")),
        {"name": "variables", "image": BUSYBOX, "command": ["env"], "env": awkward},
        busybox("writer", "echo shared >/dev/shm/a; mv /dev/shm/a /dev/shm/b; readlink /proc/self/ns/ipc"),
        busybox("reader", "until cat /dev/shm/b 2>/dev/null; do sleep 0.2; done; readlink /proc/self/ns/ipc"),
        busybox("sysctl", "cat /proc/sys/net/ipv4/tcp_keepalive_time"),
        busybox("secret", "stat -f -c %T /var/run/secrets/kubernetes.io/serviceaccount"),
        busybox("small", "! dd if=/dev/zero of=/v/f bs=1M count=3 2>/dev/null; rm /v/f", volumeMounts=at("memory")),
        limited("child", f"{HUNGRY}; exit 0"),
        limited("several", "for i in 1 2 3 4; do dd if=/dev/zero bs=24M count=1 | sleep 3600 & done; wait"),
    ]
    volumes = [
        {"name": "host", "hostPath": {"path": str(host)}},
        {"name": "memory", "emptyDir": {"medium": "Memory", "sizeLimit": "2Mi"}},
    ]
    context = {"fsGroup": 7, "seccompProfile": {"type": "RuntimeDefault"}}
    context["sysctls"] = [{"name": "net.ipv4.tcp_keepalive_time", "value": "77"}]
    return pod_manifest("scripted", containers=containers, volumes=volumes, securityContext=context)


def servers(cluster, name, **spec):
    def server(image, *probe):
        loaded = image.load(cluster)
        readiness = {"exec": {"command": list(probe)}, "periodSeconds": 2, "timeoutSeconds": 30}
        return {"name": loaded.partition(":")[0], "image": loaded, "readinessProbe": readiness}

    containers = [server(stock.redis, "redis-cli", "ping"), server(stock.postgres, "pg_isready", "-Upostgres")]
    if not spec:
        containers.append({"name": "nginx", "image": stock.nginx.load(cluster)})
    return pod_manifest(name, containers=[*containers, busybox("client", "sleep 3600")], **spec)


@pytest.fixture(scope="module")
def host(module_cluster):
    return module_cluster.lab.shared_folder(f"runtime-{module_cluster.namespace}")


@pytest.fixture(scope="module")
def pods(module_cluster, host):
    scratch = [{"name": "v", "emptyDir": {"sizeLimit": "1Mi"}}]
    filler = busybox("main", "head -c 3000000 /dev/urandom >/v/f; sleep 3600", volumeMounts=at("v"))
    planter = busybox("planter", "ln -s /home /v/link", volumeMounts=at("v"))
    escaper = busybox("main", "ls /v", volumeMounts=at("v", subPath="link"))
    leaver = busybox("leaver", "sleep 4321 & touch /dev/shm/left")
    watcher = busybox("main", "until [ -e /dev/shm/left ] && ! ps | grep -q 'sleep 43[2]1'; do sleep 0.2; done; ps")
    module_cluster.apply(
        scripted(host),
        pod_manifest("full", containers=[filler], volumes=scratch),
        pod_manifest("escape", initContainers=[planter], containers=[escaper], volumes=scratch),
        pod_manifest("shared", containers=[leaver, watcher], shareProcessNamespace=True),
        servers(module_cluster, "root"),
        servers(module_cluster, "user", securityContext={"runAsUser": 999, "runAsGroup": 999}),
    )
    return module_cluster


def ended(cluster, name):
    statuses = cluster.wait_phase("scripted", "Failed")["status"]["containerStatuses"]
    return next(status["state"]["terminated"] for status in statuses if status["name"] == name)


def words(cluster, name):
    assert ended(cluster, name)["exitCode"] == 0
    return cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/scripted/log?container={name}").split()


@pytest.mark.parametrize(
    ("name", "held", "sealed"), [("default", 0xA80425FB, "0"), ("strict", 0x20, "1"), ("user", 0, "0")]
)
def test_capabilities(pods, name, held, sealed):
    assert words(pods, name) == ["CapEff:", f"{held:016x}", "NoNewPrivs:", sealed]


def test_files_belong_to_the_real_user(pods, host):
    words(pods, "user")
    assert (host / "made").owner() == "alice"


def test_the_largest_variable_arrives_whole(pods):
    assert {f"LARGEST={LARGEST}", "a.b-c=1"} <= set(words(pods, "variables"))


def test_a_pod_shares_its_own_ipc_and_shared_memory(pods):
    assert words(pods, "reader") == ["shared", *words(pods, "writer")]
    assert words(pods, "writer") not in ([pods.lab.out("readlink", "/proc/self/ns/ipc", node=n)] for n in ("n1", "n2"))


def test_sysctls_secrets_and_memory_volumes(pods):
    assert [words(pods, name) for name in ("sysctl", "secret", "small")] == [["77"], ["tmpfs"], []]


@pytest.mark.parametrize("name", ["child", "several"])
def test_the_memory_limit_holds_for_all_of_a_containers_processes(pods, name):
    assert (ended(pods, name)["exitCode"], ended(pods, name)["reason"]) == (137, "OOMKilled")


def test_an_empty_dir_over_its_limit_evicts_the_pod(pods):
    status = pods.wait_phase("full", "Failed")["status"]
    assert status["reason"] == "Evicted" and 'volume "v" exceeds the limit "1Mi"' in status["message"]


def test_a_sub_path_cannot_leave_its_volume(pods):
    pods.wait_for(
        "escape", lambda pod: "outside" in pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"]
    )


def test_in_a_shared_pid_namespace_a_containers_processes_end_with_it(pods):
    pods.wait_phase("shared", "Succeeded")
    assert "python" not in pods.logs("shared", "-c", "main")


def test_nginx_drops_to_workers_and_serves(pods):
    pods.wait_ready("root", 300)
    assert "Welcome to nginx!" in eventually(lambda: pods.exec("root", "wget -qO- 127.0.0.1", "-c", "client"))


@pytest.mark.parametrize("pod", ["root", "user"])
def test_redis_and_postgres_become_their_users(pods, pod):
    pods.wait_ready(pod, 300)
    assert pods.exec(pod, "redis-cli set a 1; redis-cli save; redis-cli incr a", "-c", "redis").split() == [
        "OK",
        "OK",
        "2",
    ]
    assert pods.exec(pod, "psql -U postgres -Atc 'select 6 * 7'", "-c", "postgres") == "42"


def test_gosu_works_beside_a_first_process_that_has_left_root(pods):
    pods.wait_ready("root", 300)
    show = "sh -c 'echo $(id -u) $(id -g) $HOME $0' 'a  b'"
    script = f"gosu postgres {show}; gosu 7:postgres {show}; "
    script += "gosu nobody-here true 2>/dev/null || gosu 7 sh -c 'exit 3' || echo $?"
    assert pods.exec("root", "id -u", "-c", "postgres") == "0"
    assert pods.exec("root", script, "-c", "postgres").splitlines() == [
        "999 999 /var/lib/postgresql a b",
        "7 999 / a b",
        "3",
    ]

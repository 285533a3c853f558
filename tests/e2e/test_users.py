"""Real programs that change users or check owners, in pods with one user. The pods start together."""

import base64
import subprocess

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually
from tests.images import stock
from tests.images.services import services

SSH = "ssh -i /keys/id -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR"
SSHD = "/usr/sbin/sshd -De -h /keys/id -o AuthorizedKeysFile=/keys/id.pub -o StrictModes=no -o LogLevel=ERROR"
IDS = "sh -c 'echo $(id -u) $(id -g)'"
WAYS_TO_LEAVE_ROOT = {
    "su": "su app -c 'echo $(id -u) $(id -g)'",
    "runuser": f"runuser -u app -- {IDS}",
    "sudo": f"sudo -u app {IDS}",
    "chroot": f"/usr/sbin/chroot --userspec=app:app / {IDS}",
    "setpriv": f"/usr/bin/setpriv --reuid app --regid app --clear-groups {IDS}",
    "s6-setuidgid": f"s6-setuidgid app {IDS}",
    "a gosu that came later": f"cp /usr/sbin/gosu /tmp/later && /tmp/later app {IDS}",
}
TLS = "-c ssl=on -c ssl_cert_file=/keys/tls.crt -c ssl_key_file=/keys/tls.key -c hba_file=/keys/hba"


def secret(folder):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "id"], check=True)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=db"
    subprocess.run([*request.split(), "-keyout", "tls.key", "-out", "tls.crt"], cwd=folder, check=True)
    (folder / "hba").write_text("local all all trust\nhostssl all all 127.0.0.1/32 trust\n")
    data = {path.name: base64.b64encode(path.read_bytes()).decode() for path in folder.iterdir()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "keys"}, "data": data}


def manifest(name, containers, mode, annotations=None, **context):
    for container in containers:
        container["volumeMounts"] = [{"name": "keys", "mountPath": "/keys"}]
    volumes = [{"name": "keys", "secret": {"secretName": "keys", "defaultMode": mode}}]
    return pod_manifest(
        name, annotations=annotations or {}, containers=containers, volumes=volumes, securityContext=context
    )


def server(name, script, port=None):
    container = {"name": name, "image": services.name, "command": ["sh", "-c", f"exec {script}"]}
    return container | ({"readinessProbe": {"tcpSocket": {"port": port}, "periodSeconds": 1}} if port else {})


def database():
    probe = {"exec": {"command": ["pg_isready", "-Upostgres"]}, "periodSeconds": 2, "timeoutSeconds": 30}
    return {"name": "db", "image": stock.postgres.name, "args": ["postgres", *TLS.split()], "readinessProbe": probe}


@pytest.fixture(scope="module")
def pods(module_cluster, tmp_path_factory):
    services.load(module_cluster), stock.postgres.load(module_cluster)
    supervisors = (
        server("supervisord", "supervisord -c /etc/supervisord.conf"),
        server("s6", "s6-svscan /etc/services.d"),
    )
    module_cluster.apply(
        secret(tmp_path_factory.mktemp("keys")),
        manifest("root", [server("sshd", SSHD, 22), *supervisors], 0o600),
        manifest("user", [server("sshd", f"{SSHD} -p 2222", 2222)], 0o644, runAsUser=1000),
        manifest("slow", [server("sshd", SSHD, 22)], 0o600, {"slurm-job.hpk.io/fast-path": "off"}, runAsGroup=1500),
        manifest("db", [database()], 0o640, fsGroup=999),
    )
    return module_cluster


def address(pods, name):
    return pods.wait_ready(name, 180)["status"]["podIP"]


@pytest.mark.parametrize("pod", ["root", "slow"])
def test_each_way_to_leave_root_leaves_it(pods, pod):
    pods.wait_ready(pod, 180)
    script = "; ".join(f"echo {name}: $({command})" for name, command in WAYS_TO_LEAVE_ROOT.items())
    assert pods.exec(pod, script, "-c", "sshd").splitlines() == [f"{name}: 1000 1000" for name in WAYS_TO_LEAVE_ROOT]


@pytest.mark.parametrize(("container", "note"), [("supervisord", "/tmp/supervised"), ("s6", "/tmp/s6")])
def test_a_supervisor_runs_its_service_as_another_user(pods, container, note):
    pods.wait_ready("root", 180)
    assert eventually(lambda: pods.exec("root", f"cat {note}", "-c", container)) == "1000 1000"


@pytest.mark.parametrize(
    ("client", "host", "login", "uid"),
    [
        ("user", "root", "root", 0),
        ("user", "root", "app", 1000),
        ("user", "slow", "app", 1000),
        ("root", "user", "app", 1000),
    ],
)
def test_sshd_accepts_a_key_from_a_secret_and_gives_a_terminal(pods, client, host, login, uid):
    pods.wait_ready(client, 180)
    target = f"-p {2222 if host == 'user' else 22} {login}@{address(pods, host)}"
    said = pods.exec(client, f"{SSH} {target} id -u; {SSH} -tt {target} 'tty; id -u'", "-c", "sshd").split()
    assert (said[0], said[1].rpartition("/")[0], said[2]) == (str(uid), "/dev/pts", str(uid))


def test_postgres_serves_tls_with_a_key_from_a_secret(pods):
    pods.wait_ready("db", 180)
    query = "select ssl from pg_stat_ssl where pid = pg_backend_pid()"
    assert pods.exec("db", f"psql 'host=127.0.0.1 user=postgres sslmode=require' -Atc '{query}'") == "t"


def test_a_shared_process_namespace_lets_one_user_read_its_processes(pods):
    def busybox(name, script):
        return {"name": name, "image": "busybox:1.36", "command": ["sh", "-c", script]}

    first = busybox("first", "echo mine >/tmp/note; until [ -e /dev/shm/read ]; do sleep 0.2; done")
    second = busybox(
        "main", "until cat /proc/*/root/tmp/note 2>/dev/null | grep -m1 .; do sleep 0.2; done; >/dev/shm/read"
    )
    context = {"runAsUser": 1234}
    pods.apply(pod_manifest("both", containers=[first, second], shareProcessNamespace=True, securityContext=context))
    pods.wait_phase("both", "Succeeded")
    assert pods.logs("both", "-c", "main") == "mine\n"

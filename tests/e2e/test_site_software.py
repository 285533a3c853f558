"""The image hpk.internal/host, and plain Slurm jobs in the pod network. The tests share a few pods."""

import pwd

import pytest

from hpk.base.records import Json
from tests.e2e.test_argo_shape import ARGOEXEC, argo_pod
from tests.harness.cluster import Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import Lab
from tests.harness.network import fetch, service, web_pod
from tests.harness.terminal import login
from tests.harness.waiting import eventually

HOST = "hpk.internal/host"
ALICE = "alice {0.pw_uid} {0.pw_gid} /home/alice /home/alice"
WHO = "echo $(id -un) $(id -u) $(id -g) $HOME $PWD"
SUBMIT = (
    "timeout 100 sbatch --quiet --wait --chdir={0} --output={1} --wrap 'echo $(id -un) $SLURM_JOB_NAME' && cat {0}/{1}"
)


def host_pod(name: str, script: str, annotations: dict[str, str] | None = None, **container: object) -> Json:
    pod = pod_manifest(name, annotations=annotations or {})
    pod["spec"]["containers"][0] |= {"image": HOST, "command": ["bash", "-euc", script], **container}
    return pod


def install_module(cluster: Cluster) -> str:
    """Returns the commands that load it and run its program, which prints "solved"."""
    program = cluster.put("apps/bin/solver", "#!/bin/sh\necho solved\n", 0o755)
    module = cluster.put("apps/modules/solver/1.0", f"#%Module\nprepend-path PATH {program.parent}\n")
    return f"module use {module.parent.parent}; module load solver; solver"


@pytest.fixture(scope="module")
def site(module_cluster: Cluster) -> Cluster:
    """Starts all the pods at once."""
    cluster, solve = module_cluster, install_module(module_cluster)
    mounts = [
        {"name": "settings", "mountPath": "/etc/solver/settings"},
        {"name": "work", "mountPath": "/work-folder"},
        {"name": "work", "mountPath": str(cluster.home / "mounted")},
    ]
    notebook = host_pod("notebook", f"{WHO}; {solve}; exec sleep 3600", volumeMounts=mounts)
    notebook["spec"] |= {
        "securityContext": {"runAsUser": 8737, "runAsNonRoot": True},
        "volumes": [{"name": "settings", "configMap": {"name": "settings"}}, {"name": "work", "emptyDir": {}}],
    }
    step = argo_pod("step", f"cat /in/file; bash -ec '{solve}' >/tmp/parameter")
    step["spec"]["containers"][1]["image"] = f"{HOST}:latest"
    greedy = host_pod("greedy", "exec python3 -c 'import time; x = b\"x\" * (200 << 20); time.sleep(60)'")
    greedy["spec"]["containers"][0]["resources"] = {"limits": {"memory": "64Mi"}}
    maps = {"settings": {"steps": "7"}, "argoexec": {"argoexec": ARGOEXEC}}
    cluster.apply(
        *({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": k}, "data": v} for k, v in maps.items()),
        *(notebook, step, greedy, web_pod("server", "n1"), service("web", "server", 80)),
        host_pod("ranks", "true", {"slurm-job.hpk.io/flags": "--ntasks=2"}),
    )
    cluster.wait_ready("notebook")
    cluster.wait_ready("server")
    return cluster


def test_it_runs_a_module_as_the_user(site: Cluster) -> None:
    expected = [ALICE.format(pwd.getpwnam("alice")), "solved"]
    eventually(lambda: site.logs("notebook").splitlines() == expected)
    site.wait_event("notebook", words="runAsUser is ignored")


def test_it_has_its_volumes_the_home_and_a_private_tmp(site: Cluster) -> None:
    script = f"""
        echo kept >{site.home}/result; echo shared >/work-folder/file; echo private >/tmp/{site.namespace}
        cat /etc/solver/settings/steps; echo; cat {site.home}/mounted/file
        test -s /var/run/secrets/kubernetes.io/serviceaccount/token
    """
    assert site.exec("notebook", script).split() == ["7", "shared"]
    assert site.lab.outside(site.home / "result").read_text() == "kept\n"
    assert not any(site.lab.outside(f"/tmp/{site.namespace}", node).exists() for node in ("n1", "n2"))


def test_it_reaches_services_and_submits_jobs(site: Cluster) -> None:
    eventually(lambda: site.exec("notebook", "busybox timeout 2 busybox wget -qO- web") == "server")
    assert site.exec("notebook", SUBMIT.format(site.home, "job.out")) == "alice wrap"
    assert site.job_id("notebook") in site.exec("notebook", "timeout 60 squeue --me -ho %i").split()


def test_srun_has_its_streams_and_its_status(site: Cluster) -> None:
    script = "echo in | timeout 100 srun --quiet --nodes=2 sh -c 'echo $(hostname)-$(cat); exit 7' || echo $?"
    assert sorted(site.exec("notebook", script).split()) == ["7", "n1-in", "n2-in"]


def test_srun_works_in_hpk_shell(site: Cluster) -> None:
    srun = "timeout", 100, "srun", "--quiet", "--nodes=2", "sh", "-c", "echo $(hostname)-$(cat); exit 7"
    result = site.hpk("shell", "--", *srun, stdin="in", check=False)
    assert (result.returncode, sorted(result.stdout.split())) == (7, ["n1-in", "n2-in"]), result.stderr


@pytest.mark.slow
def test_srun_in_hpk_shell_has_the_terminal(site: Cluster) -> None:
    with login(site.lab, site.env) as terminal:
        terminal.type("hpk shell -- bash --norc --noediting\n")
        assert terminal.status() == 0
        terminal.type("srun --job-name=on-terminal --pty sh -c 'tty; read -r line; exit $line'\n")
        terminal.until("/dev/pts/")
        terminal.type("5\n")
        assert terminal.status() == 5
        terminal.type("srun --job-name=on-terminal --begin=now+1day true\n")
        terminal.until("queued and waiting")
        terminal.type("\x03")
        assert terminal.status() != 0
        terminal.type("srun --job-name=on-terminal sh -c 'echo began-$((6 * 7)); sleep 3600' &\n")
        terminal.until("began-42")
        terminal.type('test -n "$HPK_SHELL_IP" && kill %1 && wait\n')
        assert terminal.status() == 0
        eventually(lambda: "on-terminal" not in {job[1] for job in site.lab.jobs()})


def test_it_is_an_argo_step(site: Cluster) -> None:
    site.wait_phase("step", "Succeeded")
    assert site.logs("step", "-c", "wait").split()[2:] == ["input", "input", "nested", "code=0", "solved"]


def test_its_memory_limit_holds(site: Cluster) -> None:
    (status,) = site.wait_phase("greedy", "Failed")["status"]["containerStatuses"]
    assert (status["state"]["terminated"]["reason"], status["imageID"]) == ("OOMKilled", HOST)


def test_ranks_wait_with_the_reason_and_get_no_job(site: Cluster) -> None:
    def explained(pod: Json) -> bool:
        return "cannot run as ranks" in pod["status"]["containerStatuses"][0]["state"]["waiting"]["message"]

    assert "slurm-job.hpk.io/id" not in site.wait_for("ranks", explained)["metadata"]["annotations"]


def test_a_plain_job_joins_the_pod_network_under_its_nodes_names(site: Cluster) -> None:
    stop = site.home / f"stop-{site.namespace}"
    task = f"""
        cd $(mktemp -d); echo $SLURMD_NODENAME >index.html; busybox httpd -f -p 8000 & trap "kill $!; rm -r $PWD" EXIT
        until busybox wget -qO- task0.job-$SLURM_JOB_ID:8000 web >got; do sleep 0.2; done
        echo $SLURM_JOB_ID $(cat got)
        until [ -e {stop} ]; do sleep 0.2; done
    """
    shell = "hpk", "shell", "-n", site.namespace, "--name", " Solver", "--", "bash", "-c", task
    with site.spawn("timeout", 170, "srun", "--nodes=2", "--ntasks=2", *shell) as job:
        assert job.stdout
        first, second = job.stdout.readline().split(), job.stdout.readline().split()
        assert first == second and first[1:] == ["n1", "server"]
        names = {f"n2.job-{first[0]}": "n2", f"n1.solver.{site.namespace}.svc.cluster.local": "n1"}
        eventually(lambda: {name: fetch(site, "server", f"{name}:8000") for name in names} == names)
        lookup = "getent ahostsv4 solver | cut -d' ' -f1 | sort -u"
        assert len(site.exec("notebook", lookup).split()) == 2
        site.lab.put(stop, "")
        assert job.wait(120) == 0
    eventually(lambda: not site.exec("notebook", lookup))


@pytest.mark.slow
def test_the_job_of_an_srun_ends_with_its_pod(site: Cluster) -> None:
    site.apply(host_pod("caller", "srun --job-name=called sh -c 'echo begun; sleep 3600'; true"))
    eventually(lambda: "begun" in site.logs("caller"))
    site.kubectl("delete", "pod", "caller")
    eventually(lambda: "called" not in {job[1] for job in site.lab.jobs()})


@pytest.mark.slow
def test_it_runs_in_a_pool_and_srun_works_on_the_nodes_network(site: Cluster) -> None:
    site.hpk("pool", "start", "--name=site", "--cpus-per-task=2", "--mem=1G")
    try:
        pooled = host_pod(
            "pooled",
            f"{WHO}; {SUBMIT.format(site.home, 'pooled.out')}; srun -Q echo ran",
            {"slurm-job.hpk.io/pool": "site"},
        )
        on_node = host_pod("on-node", "timeout 100 srun --quiet --nodes=2 hostname | sort")
        on_node["spec"]["hostNetwork"] = True
        site.apply(pooled, on_node)
        for name in ("pooled", "on-node"):
            site.wait_phase(name, "Succeeded")
        assert site.logs("pooled").splitlines() == [ALICE.format(pwd.getpwnam("alice")), "alice wrap", "ran"]
        assert site.logs("on-node").split() == ["n1", "n2"]
    finally:
        site.hpk("pool", "stop", "site")


@pytest.mark.slow
def test_the_prologue_and_names_reach_it_in_host_mode(make: Factory, lab: Lab) -> None:
    prologue = f"{install_module(Cluster(lab))} >/dev/null; export LD_LIBRARY_PATH=/site/lib"
    cluster = make.cluster({"network.mode": "host", "runtime.prologue": prologue})
    cluster.apply(host_pod("loaded", "solver; module is-loaded solver; echo $LD_LIBRARY_PATH; exec sleep 3600"))
    cluster.wait_ready("loaded")
    eventually(lambda: cluster.logs("loaded").split() == ["solved", "/site/lib"])
    with cluster.spawn("timeout", 170, "srun", "-w", "n2", "hpk", "shell", "--name", "plain", "cat") as job:
        eventually(lambda: cluster.exec("loaded", "getent hosts n2.plain").split()[0] == cluster.lab.address("n2"))
        job.communicate(timeout=120)

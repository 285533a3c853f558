"""Ranks across both nodes. The pods start together, and each test looks at one."""

import re
import shlex

import pytest

from hpk.agent.runtime.mpi.steps import on_each_node
from tests.harness.cluster import BUSYBOX, pod_manifest
from tests.harness.network import service, web_pod
from tests.harness.waiting import eventually
from tests.images import mpi

ACROSS = {"flags": "--nodes=2 --ntasks=3"}
RESULT = "ranks=3 sum=500500"
SHOW = """
echo "rank $SLURM_PROCID of $SLURM_NTASKS on $(hostname) in $PWD: $AWKWARD $(cat /work/prepared /work/settings/a)"
test $WORLD_SIZE = own
nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT -e true
touch /private /work/rank$SLURM_PROCID
trap 'sleep $SLURM_PROCID; echo "rank $SLURM_PROCID stopped"; exit 9' TERM
echo "rank $SLURM_PROCID waits"; while :; do sleep 0.3; done
"""
# Rank 0 listens where PyTorch's would.
MEET = """
echo "rank $RANK of $WORLD_SIZE is $LOCAL_RANK on $(hostname) with $MASTER_PORT"
if [ $RANK = 0 ]; then for _ in 1 2; do nc -l -p $MASTER_PORT -e echo met; done
else until nc $MASTER_ADDR $MASTER_PORT </dev/null 2>/dev/null | grep met; do sleep 0.3; done; fi
"""
# The Service is made after the ranks have started.
CLIENT = """
echo "rank $SLURM_PROCID begun"
until page=$(timeout 20 wget -qO- http://store:9000 2>/dev/null); do sleep 0.5; done
echo "rank $SLURM_PROCID on $(hostname) got $page"
wget -qO- http://store:9001 2>&1 | grep -o 'Connection refused'
"""
NAMES = """
echo "share $(ip -4 -o address show eth0 | awk '{print $4}') is $(nslookup -type=a pod$SLURM_NODEID.$NAME | tail -2)"
echo all $(nslookup -type=a $NAME | grep -c '^Name'); mpi-sum
"""


def parallel(name, script, annotations, image=BUSYBOX, **fields):
    ours = {key if "/" in key else f"slurm-job.hpk.io/{key}": value for key, value in annotations.items()}
    manifest = pod_manifest(name, script, ours)
    manifest["spec"]["containers"][0] |= {"image": image, **fields}
    return manifest


def whole():
    mounts = [{"name": "work", "mountPath": "/work"}, {"name": "settings", "mountPath": "/work/settings"}]
    env = [{"name": "AWKWARD", "value": "a  '$b' `c`"}, {"name": "WORLD_SIZE", "value": "own"}]
    manifest = parallel("whole", SHOW, ACROSS, volumeMounts=mounts, env=env, workingDir="/not/in/image")

    def once(name, script):
        return {"name": name, "image": BUSYBOX, "command": ["sh", "-c", script], "volumeMounts": mounts}

    manifest["spec"]["containers"].insert(0, once("beside", "ip -4 -o address show eth0"))
    manifest["spec"] |= {
        "initContainers": [once("prepare", "printf once >>/work/prepared")],
        "volumes": [{"name": "work", "emptyDir": {}}, {"name": "settings", "configMap": {"name": "settings"}}],
        "terminationGracePeriodSeconds": 100,
    }
    return manifest


def client_with_init_container():
    """The pod then has a network of its own, which its ranks do not share."""
    manifest = parallel("mixed-client", CLIENT, ACROSS)
    manifest["spec"]["initContainers"] = [{"name": "first", "image": BUSYBOX, "command": ["true"]}]
    return manifest


@pytest.fixture(scope="module")
def pods(module_cluster):
    openmpi, mpich = mpi.openmpi.load(module_cluster), mpi.mpich.load(module_cluster)
    borrowed = {"slurm-job.knoc.io/flags": ACROSS["flags"], "slurm-job.knoc.io/mpi-flags": "--mca mine 5"}
    name = [{"name": "NAME", "value": f"private.{module_cluster.namespace}.svc.cluster.local"}]
    hungry = "[ $SLURM_PROCID = 1 ] || sleep 3600; dd if=/dev/zero of=/dev/null bs=400M count=1"
    module_cluster.apply(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"a": " A"}},
        whole(),
        parallel("openmpi", "mpi-sum", ACROSS, openmpi),
        parallel("mpich", "mpi-sum", ACROSS | {"mpi-flags": "--mpi=pmi2"}, mpich),
        parallel("borrowed", 'test "$OMPI_MCA_mine" = 5; mpi-sum', borrowed, openmpi),
        parallel("once", "echo begun; mpirun mpi-sum", ACROSS | {"launch": "once"}, openmpi),
        parallel("private", NAMES, ACROSS | {"network": "pod"}, openmpi, env=name),
        parallel("torch", MEET, ACROSS),
        parallel("failing", "[ $SLURM_PROCID != 2 ] || exit 7; sleep 3600", ACROSS),
        parallel("hungry", hungry, {"flags": "--ntasks=2"}, resources={"limits": {"memory": "64Mi"}}),
    )
    return module_cluster


def log(cluster, pod, container="main"):
    return cluster.api(f"/api/v1/namespaces/{cluster.namespace}/pods/{pod}/log?container={container}")


def ending(pod):
    state = next(each for each in pod["status"]["containerStatuses"] if each["name"] == "main")["state"]["terminated"]
    return state["exitCode"], state["reason"]


def assert_summed_across_nodes(text):
    assert text.count(RESULT) == 1, text
    assert set(re.findall(r"rank \d of 3 on (\w+)", text)) == {"n1", "n2"}, text


def test_mpich(pods):
    """Debian's MPICH often never returns from MPI_Finalize over TCP, under plain srun too, so no test awaits that."""
    pods.wait_for("mpich", lambda pod: pod["status"]["phase"] != "Pending", 300)
    eventually(lambda: assert_summed_across_nodes(log(pods, "mpich")) or True)
    pods.kubectl("delete", "pod", "mpich")


@pytest.mark.parametrize("name", ["openmpi", "borrowed", "once", "private"])
def test_open_mpi(pods, name):
    pods.wait_phase(name, "Succeeded", 300)
    assert_summed_across_nodes(log(pods, name))
    assert log(pods, name).count("begun") == (name == "once")


def test_each_node_has_an_address_and_a_name_in_the_pod_network(pods):
    pods.wait_phase("private", "Succeeded", 300)
    shares = re.findall(r"share (10\.244\.[\d.]+)/16 is Address: (\S+)", log(pods, "private"))
    assert len(shares) == 3 and len(set(shares)) == 2 and all(own == named for own, named in shares)
    assert log(pods, "private").count("all 2") == 3


def test_a_helper_step_starts_although_the_ranks_hold_all_the_memory(pods):
    """In a pod either may reach Slurm first."""
    helper = shlex.join(on_each_node({"SLURM_JOB_NUM_NODES": "2"}))
    script = f"srun sh -c 'echo; exec sleep 600' | {{ read -r; {helper} hostname; scancel $SLURM_JOB_ID; }}"
    salloc = ("salloc", "--nodes=2", "--ntasks=3", "--mem-per-cpu=100M")
    assert sorted(pods.run(*salloc, "bash", "-c", script, check=False).stdout.split()) == ["n1", "n2"]


def test_ranks_get_pytorchs_variables(pods):
    pods.wait_phase("torch", "Succeeded", 300)
    ranks = sorted(re.findall(r"rank (\d) of 3 is (\d) on (n\d) with (2\d{4})", log(pods, "torch")))
    assert [rank[0] for rank in ranks] == ["0", "1", "2"] and len({rank[1:3] for rank in ranks}) == 3
    assert log(pods, "torch").count("met") == 2


def test_ranks_use_a_service_by_its_name(pods):
    clients = ("client", "mixed-client")
    pods.apply(web_pod("store", "n1"), parallel("client", CLIENT, ACROSS), client_with_init_container())
    for name in clients:
        pods.wait_phase(name, "Running", 300)
        eventually(lambda name=name: log(pods, name).count("begun") == 3)
    ports = [{"name": "open", "port": 9000, "targetPort": 80}, {"name": "closed", "port": 9001}]
    pods.apply(service("store", "store", 9000, ports=ports))
    for name in clients:
        pods.wait_phase(name, "Succeeded", 300)
        nodes = re.findall(r"rank \d on (n\d) got store", log(pods, name))
        assert (len(nodes), set(nodes), log(pods, name).count("Connection refused")) == (3, {"n1", "n2"}, 3)
    pods.kubectl("delete", "pod", "store", "--wait=false")


def test_one_failing_rank_ends_them_all_with_its_code(pods):
    assert ending(pods.wait_phase("failing", "Failed", 300)) == (7, "Error")


def test_the_memory_limit_is_for_each_rank(pods):
    assert ending(pods.wait_phase("hungry", "Failed", 300)) == (137, "OOMKilled")


def test_ranks_get_the_pods_variables_volumes_and_grace_period(pods):
    pods.wait_phase("whole", "Running", 300)
    eventually(lambda: log(pods, "whole").count("waits") == 3)
    for rank in range(3):
        assert re.search(rf"rank {rank} of 3 on n\d in /not/in/image: a  '\$b' `c` once A", log(pods, "whole"))
    assert pods.exec("whole", "cd /work; echo rank*", "-c", "main") == "rank0 rank1 rank2"
    assert log(pods, "whole", "beside").count("inet 10.244.") == 1
    pods.api(f"/api/v1/namespaces/{pods.namespace}/pods/whole", "PATCH", {"spec": {"activeDeadlineSeconds": 1}})
    assert ending(pods.wait_phase("whole", "Failed")) == (9, "Error")
    assert log(pods, "whole").count("stopped") == 3

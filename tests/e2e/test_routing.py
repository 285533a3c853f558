"""Pods find their partition and their nodes, at a site with several of each."""

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

HOSTNAME = "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
ROUTES = [{"labels": {"tier": "quick"}, "flags": "-p debug"}, {"flavor": "roomy", "flags": "-p cpu -c3"}]
# The partitions whose names begin with "a" would come first, if the user could use them.
LAYOUT = """
sed -i '/^NodeName=/d; /^PartitionName=/d' slurm.conf
cat >>slurm.conf <<END
NodeName=n1 CPUs=8 RealMemory=4000 Features=old
NodeName=n2 CPUs=8 RealMemory=4000 Features=new,ib
NodeName=n3 CPUs=32 RealMemory=16000 Features=new Gres=gpu:a100:1,gpu:a100_1g.5gb:1
PartitionName=main Nodes=n[1-2] Default=YES MaxTime=1:00:00
PartitionName=debug Nodes=n[1-2] MaxTime=5:00
PartitionName=cpu Nodes=n[1-2] MaxTime=8:00:00 MaxMemPerCPU=500
PartitionName=gpu Nodes=n3 MaxTime=8:00:00
PartitionName=a-group Nodes=n3 MaxTime=8:00:00 AllowGroups=bob
PartitionName=a-down Nodes=n3 MaxTime=8:00:00 State=DOWN
PartitionName=a-hidden Nodes=n3 MaxTime=8:00:00 Hidden=YES
PartitionName=a-root Nodes=n3 MaxTime=8:00:00 RootOnly=YES
END
printf 'NodeName=n3 Name=gpu Type=%s File=/dev/gpu%s\\n' a100 0 a100_1g.5gb 1 >gres.conf
"""


@pytest.fixture(scope="module")
def site(module_make):
    lab = module_make.lab(nodes=3)
    lab.sh(f"cd /etc/slurm\n{LAYOUT}", user="root")
    nodes = ("login", "n1", "n2", "n3")
    for node in nodes:
        lab.crash(node)
    for saved in (lab.dir / "state").glob("*_state*"):
        saved.unlink()
    for node in nodes:
        lab.boot(node)
    eventually(lambda: lab.out("sinfo", "-h", "-p", "main,gpu", "-t", "idle", "-o", "%D") == "3")
    return module_make.cluster({"slurm.routes": ROUTES}, lab=lab)


def pod(name, limits=None, script="echo GPU=$CUDA_VISIBLE_DEVICES", annotations=None, labels=None, **spec):
    manifest = pod_manifest(name, script, annotations or {}, **spec)
    manifest["spec"]["containers"][0]["resources"] = {"limits": limits or {}}
    manifest["metadata"]["labels"] = labels or {}
    return manifest


def job_of(site, name):
    words = site.run("scontrol", "show", "job", site.job_id(name).partition(".")[0]).stdout.split()
    return dict(word.split("=", 1) for word in words if "=" in word)


def ran(site, name):
    site.wait_phase(name, "Succeeded")
    job = job_of(site, name)
    return job["Partition"], job["NodeList"], site.logs(name).strip()


def said(site, name, reason):
    return eventually(lambda: [each["message"] for each in site.events(name) if each["reason"] == reason])[-1]


def required(*expressions):
    entries = [{"key": key, "operator": operator, "values": values} for key, operator, *values in expressions]
    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": entries}]}}}


def rule(kind, app):
    return {kind: {REQUIRED: [{"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": app}}}]}}


def test_pods_go_to_the_least_special_partition_that_holds_them(site):
    site.apply(
        pod("gpu", {"nvidia.com/gpu": 2}),
        pod("long", activeDeadlineSeconds=7200),
        pod("labelled", labels={"tier": "quick"}),
        pod("flavored", annotations={"slurm-job.vk.io/flavor": "roomy"}),
        pod("ranks", {"cpu": 1}, "true", {"slurm-job.hpk.io/flags": "-n2"}),
        pod("huge", {"memory": "1Ti"}),
    )
    assert ran(site, "gpu") == ("gpu", "n3", "GPU=0,1")
    assert "partition gpu: the default partition main has no GPUs" in said(site, "gpu", "Routed")
    assert [ran(site, name)[0] for name in ("long", "labelled", "flavored")] == ["cpu", "debug", "cpu"]
    assert ran(site, "ranks")[1] in ("n1", "n2")
    assert job_of(site, "flavored")["CPUs/Task"] == "3"
    assert "partition gpu gives at most 15.6Gi of memory" in site.wait_phase("huge", "Failed")["status"]["message"]
    assert "partition main gives at most 3.9Gi of memory" in said(site, "huge", "DoesNotFit")


def test_selectors_become_flags(site):
    labels = site.get("node", "hpk-kubelet")["metadata"]["labels"]
    assert labels["nvidia.com/gpu.present"] == labels["feature.slurm.hpk.io/ib"] == "true"
    site.apply(
        pod("product", nodeSelector={"nvidia.com/gpu.product": "NVIDIA-A100-SXM4-40GB"}),
        pod("slice", {"nvidia.com/mig-1g.5gb": 1}, nodeSelector={"nvidia.com/gpu.present": "true"}),
        pod("feature", nodeSelector={"feature.slurm.hpk.io/ib": "true", "partition.slurm.hpk.io/debug": "true"}),
        pod("not-here", affinity=required((HOSTNAME, "NotIn", "n1"))),
        pod("nowhere", nodeSelector={"feature.slurm.hpk.io/ib": "true", HOSTNAME: "n1"}),
    )
    assert ran(site, "product") == ("gpu", "n3", "GPU=0")
    assert ran(site, "slice") == ("gpu", "n3", "GPU=1")
    assert ran(site, "feature") == ("debug", "n2", "GPU=")
    assert ran(site, "not-here") == ("main", "n2", "GPU=")
    assert "didn't match Pod's node affinity/selector" in said(site, "nowhere", "FailedScheduling")


@pytest.mark.parametrize("pool", ["", pytest.param("big", marks=pytest.mark.slow)])
def test_replicas_that_repel_each_other_get_a_node_each(site, pool):
    site = site.in_new_namespace()
    if pool:
        site.hpk("pool", "start", "--name", pool, "--nodes=2", "--ntasks=4", "--mem=1G")
        site.kubectl("annotate", "namespace", site.namespace, f"slurm-job.hpk.io/pool={pool}")

    def lasting(name, **spec):
        return pod(name, script="sleep 3600", terminationGracePeriodSeconds=0, **spec)

    def node_of(name):
        site.wait_ready(name)
        job = site.job_id(name)
        return site.run("squeue", "-h", "-o", "%N", "-s" if "." in job else "-j", job).stdout.strip()

    def running():
        return sorted(each["metadata"]["name"] for each in site.pods("app=db") if each["status"]["phase"] == "Running")

    names = ["db0", "db1", "db2"]
    site.apply(lasting("friend", affinity=rule("podAffinity", "cache")))
    site.apply(*(lasting(name, labels={"app": "db"}, affinity=rule("podAntiAffinity", "db")) for name in names))
    eventually(lambda: len(running()) == 2)
    first, second = running()
    (third,) = set(names) - {first, second}
    assert {node_of(first), node_of(second)} == {"n1", "n2"}
    eventually(lambda: "matches pod anti-affinity rules" in site.pod(third)["status"].get("message", ""))

    assert "didn't match pod affinity rules" in said(site, "friend", "FailedScheduling")
    site.apply(lasting("cache", labels={"app": "cache"}, nodeSelector={HOSTNAME: "n2"}))
    assert node_of("friend") == node_of("cache") == "n2"

    freed = node_of(first)
    site.kubectl("delete", "pod", first, "--wait=false")
    assert node_of(third) == freed
    site.delete_namespace()
    if pool:
        site.hpk("pool", "stop")


@pytest.mark.slow
@pytest.mark.parametrize(("form", "cpus", "memory"), [("mem-per-cpu", "3", "363M"), ("none", "5", "256M")])
def test_a_pod_gets_its_memory_and_gpus_without_the_usual_flags(site, module_make, form, cpus, memory):
    cluster = module_make.cluster({"slurm.memory_form": form, "slurm.gpu_form": "none"}, lab=site.lab)
    cluster.apply(
        pod("memory", {"memory": "1Gi"}, annotations={"slurm-job.hpk.io/partition": "cpu"}),
        pod("gpu", {"nvidia.com/gpu": 2}),
    )
    assert ran(cluster, "gpu") == ("gpu", "n3", "GPU=0,1") and "TresPerNode" not in job_of(cluster, "gpu")
    assert ran(cluster, "memory")[0] == "cpu"
    assert (job_of(cluster, "memory")["CPUs/Task"], job_of(cluster, "memory")["MinMemoryCPU"]) == (cpus, memory)
    cluster.down()


@pytest.mark.slow
def test_the_control_plane_and_image_conversions_take_the_sites_forms(make):
    lab = make.lab(rules="no-mem node-count")
    cluster = make.cluster({"slurm.memory_form": "none", "images.convert_as_job": True}, "--as-job", lab=lab)
    cluster.apply(pod("plain"))
    cluster.wait_phase("plain", "Succeeded")
    assert "hpk-image-" in lab.log("jobs.txt")
    assert ["16"] in [cpus for name, *cpus in lab.jobs(columns="%j %C") if name.startswith("hpk-control-")]

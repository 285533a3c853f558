"""Groups of pods as one Slurm job. The operators' pods are replayed here; test_training.py runs the operators."""

import pytest

from tests.harness.cluster import pod_manifest
from tests.harness.waiting import eventually

ID, INDEX = "slurm-job.hpk.io/id", "batch.kubernetes.io/job-completion-index"
# Each rank serves, and goes on only once it has reached all of them by name. It serves until they all have.
MEET = """
mkdir /w; echo hi >/w/index.html; httpd -p 29500 -h /w
ask() { timeout 3 wget -qO- http://$1:29500; }
for peer in $PEERS; do until ask $peer; do sleep 0.5; done; done
echo met >/w/index.html
for peer in $PEERS; do while [ "$(ask $peer || ask $peer)" = hi ]; do sleep 0.5; done; done
sleep 5
"""


def template(script, limits=None, annotations=None, labels=None, **spec):
    manifest = pod_manifest("", script, **spec)
    manifest["spec"]["containers"][0]["resources"] = {"limits": {"memory": "64Mi"} | (limits or {})}
    return {"metadata": {"annotations": annotations or {}, "labels": labels or {}}, "spec": manifest["spec"]}


def indexed_job(name, count, script, limits=None, **fields):
    spec = {"completionMode": "Indexed", "completions": count, "parallelism": count}
    spec["template"] = template(script, limits, subdomain=name, **fields)
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}


def bare(name, script="true", limits=None, annotations=None, labels=None, **spec):
    made = template(script, limits, annotations, labels, **spec)
    return {"apiVersion": "v1", "kind": "Pod", "metadata": made["metadata"] | {"name": name}, "spec": made["spec"]}


def slurm_jobs(pods):
    return {pod["metadata"]["annotations"][ID].partition(".")[0] for pod in pods}


def wait_pods(cluster, selector, count, phase):
    def check():
        pods = [pod for pod in cluster.pods(selector) if pod["status"]["phase"] == phase]
        assert len(pods) == count, [(pod["metadata"]["name"], pod["status"]) for pod in cluster.pods(selector)]
        return pods

    return eventually(check, 240)


def wait_ended(cluster, job):
    """Well within pools.gang_wait, after which the job would end anyway."""
    eventually(lambda: job not in cluster.run("squeue", "--noheader", "--format=%i").stdout.split(), 90)


def test_two_gangs_with_room_for_one_run_in_turn(cluster):
    for name in ("a", "b"):
        script = f"PEERS='{' '.join(f'{name}-{rank}.{name}' for rank in range(4))}'{MEET}"
        service = {"spec": {"clusterIP": "None", "selector": {"job-name": name}}, "metadata": {"name": name}}
        cluster.apply({"apiVersion": "v1", "kind": "Service"} | service, indexed_job(name, 4, script, {"cpu": 12}))
    jobs = [slurm_jobs(wait_pods(cluster, f"job-name={name}", 4, "Succeeded")) for name in ("a", "b")]
    assert [len(each) for each in jobs] == [1, 1] and jobs[0] != jobs[1]
    for (job,) in jobs:
        wait_ended(cluster, job)
        assert " NumCPUs=48 " in cluster.run("scontrol", "show", "job", job).stdout


def test_a_replacement_takes_the_same_place_and_suspend_gives_the_job_back(cluster):
    script = "echo gpus=$CUDA_VISIBLE_DEVICES; until [ -e /fail ]; do sleep 0.5; done; exit 1"
    cluster.apply(indexed_job("g", 3, script, {"nvidia.com/gpu": 1}))
    first = {pod["metadata"]["annotations"][INDEX]: pod for pod in wait_pods(cluster, "job-name=g", 3, "Running")}
    (job,) = slurm_jobs(first.values())

    def seat(pod):
        return pod["status"]["hostIP"], eventually(lambda: cluster.logs(pod["metadata"]["name"]))

    seats = {index: seat(pod) for index, pod in first.items()}
    assert len(set(seats.values())) == 3
    cluster.exec(first["1"]["metadata"]["name"], "touch /fail", check=False)
    wait_pods(cluster, f"{INDEX}=1", 1, "Failed")
    (second,) = wait_pods(cluster, f"{INDEX}=1", 1, "Running")
    assert slurm_jobs([second]) == {job} and seat(second) == seats["1"]

    cluster.kubectl("patch", "job", "g", "--patch", '{"spec": {"suspend": true}}')
    wait_ended(cluster, job)


def test_an_incomplete_group_submits_nothing_and_one_that_cannot_fit_is_split(cluster):
    def kueue(name, group, **limits):
        labels, size = {"kueue.x-k8s.io/pod-group-name": group}, {"kueue.x-k8s.io/pod-group-total-count": "3"}
        return bare(name, "true", limits, size, labels)

    cluster.apply(kueue("k0", "k"), kueue("k1", "k", cpu=2), *(kueue(f"big{n}", "big", cpu=20) for n in range(3)))
    cluster.wait_event("k0", "GangIncomplete", "waits for 1 of its 3 pods")
    assert len(slurm_jobs(wait_pods(cluster, "kueue.x-k8s.io/pod-group-name=big", 3, "Succeeded"))) == 3
    cluster.wait_event("big0", "NoGang", "pod group big cannot be one job")
    assert ID not in cluster.pod("k0")["metadata"]["annotations"]
    cluster.apply(kueue("k2", "k"))
    (job,) = slurm_jobs(wait_pods(cluster, "kueue.x-k8s.io/pod-group-name=k", 3, "Succeeded"))
    wait_ended(cluster, job)


def definition(group, version, kind):
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    versions = [{"name": version, "served": True, "storage": True, "schema": schema}]
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": f"{kind.lower()}s"}}
    about = {"name": f"{kind.lower()}s.{group}"}
    kinds = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return kinds | {"metadata": about, "spec": spec | {"versions": versions}}


@pytest.fixture
def operators_kinds(cluster):
    kinds = definition("kubeflow.org", "v2beta1", "MPIJob"), definition("jobset.x-k8s.io", "v1alpha2", "JobSet")
    names = [each["metadata"]["name"] for each in kinds]
    cluster.apply(*kinds)
    eventually(lambda: cluster.kubectl("get", ",".join(names)))
    yield
    cluster.kubectl("delete", "crd", *names, "--wait=false")


def test_the_pods_of_operators_and_of_other_schedulers(cluster, operators_kinds):
    def mpi_pod(name, role, script):
        marks = {"job-name": "pi", "operator-name": "mpi-operator", "job-role": role}
        return bare(name, script, labels={f"training.kubeflow.org/{key}": value for key, value in marks.items()})

    def jobset_job(role, count):
        marks = {"jobset-name": "set", "replicatedjob-name": role, "job-index": "0"}
        labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in marks.items()}
        return indexed_job(f"set-{role}-0", count, "true", labels=labels)

    def custom(version, kind, name, **spec):
        return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}

    roles = {"Launcher": {"template": template("true")}, "Worker": {"replicas": 2}}
    jobs = {"driver": jobset_job("driver", 1), "workers": jobset_job("workers", 2)}
    replicated = [{"name": role, "template": {"spec": job["spec"]}} for role, job in jobs.items()]
    volcano = {"annotations": {"scheduling.k8s.io/group-name": "v"}, "labels": {"app": "v"}, "schedulerName": "volcano"}
    cluster.apply(
        custom(
            "kubeflow.org/v2beta1", "MPIJob", "pi", mpiReplicaSpecs=roles, launcherCreationPolicy="WaitForWorkersReady"
        ),
        *(mpi_pod(f"pi-worker-{index}", "worker", "sleep 3600") for index in range(2)),
        custom("jobset.x-k8s.io/v1alpha2", "JobSet", "set", replicatedJobs=replicated),
        jobs["workers"],
        bare("driver", "sleep 3600", labels={"spark-role": "driver"}),
        *(bare(f"v{index}", **volcano) for index in range(2)),
    )
    for name in ("v0", "v1"):  # A manifest may have its PodGroup after the pods.
        cluster.wait_event(name, "GangIncomplete", "waiting for PodGroup v")
    cluster.apply(custom("scheduling.volcano.sh/v1beta1", "PodGroup", "v", minMember=2))
    workers = wait_pods(cluster, "training.kubeflow.org/job-name=pi", 2, "Running")
    waiting = wait_pods(cluster, "job-name=set-workers-0", 2, "Pending")[0]["metadata"]["name"]
    cluster.wait_event(waiting, "GangIncomplete", "1 of its 3 pods: set-driver-0-0")
    cluster.apply(jobs["driver"], mpi_pod("pi-launcher-abcde", "launcher", "true"))
    assert len(slurm_jobs([*workers, cluster.wait_phase("pi-launcher-abcde", "Succeeded")])) == 1
    assert len(slurm_jobs(wait_pods(cluster, "jobset.sigs.k8s.io/jobset-name=set", 3, "Succeeded"))) == 1
    assert len(slurm_jobs(wait_pods(cluster, "app=v", 2, "Succeeded"))) == 1
    # Spark's driver makes its executors once it runs, so nothing may wait for them.
    executor = bare("executor", labels={"spark-role": "executor"})
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "driver", "controller": True}
    executor["metadata"]["ownerReferences"] = [
        owner | {"uid": cluster.wait_phase("driver", "Running")["metadata"]["uid"]}
    ]
    cluster.apply(executor)
    cluster.wait_phase("executor", "Succeeded")
    cluster.kubectl("delete", "mpijob/pi", "pod/pi-worker-0", "pod/pi-worker-1", "--wait=false")
    wait_ended(cluster, *slurm_jobs(workers))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_whole_gang_continues_after_its_time_limit(cluster):
    annotations = {"slurm-job.hpk.io/continue": "true", "slurm-job.hpk.io/time": "2"}
    script = "trap 'echo saved; exit 143' TERM; while :; do sleep 0.3; done"
    cluster.apply(indexed_job("c", 4, script, {"cpu": 12}, annotations=annotations, terminationGracePeriodSeconds=10))
    first = wait_pods(cluster, "job-name=c", 4, "Running")
    for pod in first:
        name = pod["metadata"]["name"]
        again = cluster.wait_for(name, lambda pod: pod["status"]["containerStatuses"][0]["restartCount"], 300)
        assert cluster.wait_ready(name)["status"]["podIP"] == again["status"]["podIP"] == pod["status"]["podIP"]
        assert cluster.logs(name, "--previous") == "saved\n"
    (job,) = slurm_jobs(wait_pods(cluster, "job-name=c", 4, "Running"))
    assert {job} != slurm_jobs(first) and not cluster.get("job/c")["status"].get("failed")

"""Which pods are a group, the one job that they get, and their seats in it."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.config.settings import Settings
from hpk.core.request import groups, sizes
from hpk.core.request.gangs import NoGangError, gang_choice, gang_flags, who_is_missing
from hpk.core.request.job import Gang, job_request
from hpk.model.cause import RefusedError
from hpk.model.flags import parse_flags
from hpk.slurm.allocation import Booking, Need, free_seat, seat_bookings
from hpk.slurm.site import read_site
from tests.unit.pods import container, pod

SITE = read_site(
    "main*|4:00:00|16|64000|(null)|c[1-4]|old\ngpu|1-00:00:00|32|256000|gpu:a100:4|g[1-2]|new\n"
    "wide|2:00:00|16|64000|(null)|w[01-20]|(null)\n"
)
INDEX, JOBSET, KUBEFLOW = "batch.kubernetes.io/job-completion-index", "jobset.sigs.k8s.io/", "training.kubeflow.org/"
LWS, TEMPLATE = "leaderworkerset.sigs.k8s.io/", {"spec": {"containers": [container()]}}
KUEUE = {"kueue.x-k8s.io/pod-group-name": "g", "kueue.x-k8s.io/pod-group-total-count": " 3\r\n"}


def member(labels, owner="", name="p", **spec):
    version, _, kind = owner.rpartition("/")
    owners = [{"apiVersion": version, "kind": kind, "name": "x", "uid": "u", "controller": True}] if owner else []
    return pod(metadata={"name": name, "labels": labels, "ownerReferences": owners}, **spec)


def source(status=None, annotations=None, **spec):
    return {
        "metadata": {"name": "x", "uid": "u", "annotations": annotations or {}},
        "spec": spec,
        "status": status or {},
    }


def indexed(count, **fields):
    return {"completionMode": "Indexed", "completions": count, "parallelism": count, "template": TEMPLATE} | fields


def found(manifest, defining, choice=None, succeeded=()):
    """The resource that is read, the group's places, those that come late, and the pod's own."""
    for clue in groups.clues(manifest, choice):
        if group := groups.group_of(clue, defining, manifest, choice, succeeded):
            place = groups.place_of(clue, defining, manifest)
            return (
                clue.resource.rpartition("/")[2],
                " ".join(each or "*" for each in group.places),
                [*group.late],
                place,
            )
    return None


def test_an_indexed_job_is_a_gang_if_all_its_pods_run_at_once_and_have_names():
    named, plain = member({INDEX: "1"}, "batch/v1/Job", subdomain="x"), member({INDEX: "1"}, "batch/v1/Job")
    assert found(named, source(**indexed(3))) == found(plain, source(**indexed(3)), True)
    assert found(named, source(**indexed(3))) == ("jobs", "x-0 x-1 x-2", [], "x-1")
    assert not found(named, source(**indexed(3)), False)
    assert not found(named, source(**indexed(3, completions=9)))
    assert not found(named, source(**indexed(1)))
    assert not found(named, source(**indexed(100_000)))
    assert not groups.clues(plain, None), "an ordinary Job's pod costs no request to the API server"


def test_a_gang_does_not_wait_for_indexes_that_are_over():
    job = source({"completedIndexes": "0-2,5", "failedIndexes": "3"}, **indexed(7))
    assert found(member({INDEX: "4"}, "batch/v1/Job", subdomain="x"), job)[1] == "x-4 x-6"


@pytest.mark.parametrize(("succeeded", "places"), [(0, "* * *"), (7, "* * *"), (9, "*")])
def test_a_job_that_asks_to_be_a_gang_has_as_many_places_as_pods_will_run(succeeded, places):
    job = source({"succeeded": succeeded}, parallelism=3, completions=10)
    assert found(member({}, "batch/v1/Job"), job, True) == ("jobs", places, [], "")


def test_other_controllers_are_gangs_on_request():
    assert not found(member({}, "apps/v1/ReplicaSet"), source(replicas=2))
    assert found(member({}, "apps/v1/ReplicaSet"), source(replicas=2), True) == ("replicasets", "* *", [], "")
    first, ordered = member({}, "apps/v1/StatefulSet", "x-0"), source(replicas=3, template=TEMPLATE)
    assert found(first, ordered, True) == ("statefulsets", "x-0 x-1 x-2", ["x-1", "x-2"], "x-0")
    assert found(first, source(replicas=2, podManagementPolicy="Parallel"), True)[2] == []


def jobset_pod(role, job=0, index=0):
    marks = {"jobset-name": "x", "replicatedjob-name": role, "job-index": str(job)}
    return member({JOBSET + key: value for key, value in marks.items()} | {INDEX: str(index)}, "batch/v1/Job")


def role(name, pods, replicas=1, **after):
    depends = {"dependsOn": [{"name": key, "status": value} for key, value in after.items()]} if after else {}
    return {"name": name, "replicas": replicas, "template": {"spec": indexed(pods)}} | depends


def test_a_jobset_is_one_gang_for_each_stage():
    roles = [role("driver", 1), role("work", 2, 2)]
    places = "x-driver-0-0 x-work-0-0 x-work-0-1 x-work-1-0 x-work-1-1"
    assert found(jobset_pod("work", 1), source(replicatedJobs=roles)) == ("jobsets", places, [], "x-work-1-0")
    in_order = source(replicatedJobs=roles, startupPolicy={"startupPolicyOrder": "InOrder"})
    assert found(jobset_pod("driver"), in_order)[1:3] == (places, places.split()[1:])
    assert found(jobset_pod("work"), source(replicatedJobs=roles), None, [jobset_pod("driver")])[1] == places[13:]

    # This is the shape of a Kubeflow TrainJob.
    staged = source(
        replicatedJobs=[role("data", 1), role("node", 2, data="Complete"), role("launcher", 1, node="Ready")]
    )
    assert not found(jobset_pod("data"), staged)
    assert found(jobset_pod("node"), staged)[1:3] == ("x-node-0-0 x-node-0-1 x-launcher-0-0", ["x-launcher-0-0"])


def test_kubeflows_jobs():
    roles = {"Worker": {"replicas": 2}, "Launcher": {"replicas": 1, "template": TEMPLATE}}
    labels = {f"{KUBEFLOW}job-name": "x", f"{KUBEFLOW}operator-name": "mpi-operator"}
    launcher = member(labels | {f"{KUBEFLOW}job-role": "launcher"}, "batch/v1/Job", "x-launcher-abcde")
    worker = member(labels | {f"{KUBEFLOW}job-role": "worker"}, "kubeflow.org/v2beta1/MPIJob", "x-worker-1")
    assert groups.clues(launcher, None) == groups.clues(worker, None)
    assert found(launcher, source(mpiReplicaSpecs=roles)) == (
        "mpijobs",
        "x-launcher x-worker-0 x-worker-1",
        [],
        "x-launcher",
    )
    patient = source(mpiReplicaSpecs=roles, launcherCreationPolicy="WaitForWorkersReady")
    assert found(worker, patient)[2:] == (["x-launcher"], "x-worker-1")

    master = member({f"{KUBEFLOW}job-name": "x"}, "kubeflow.org/v1/PyTorchJob", "x-master-0")
    job = source(pytorchReplicaSpecs={"Worker": {"replicas": 1}, "Master": {}})
    assert found(master, job) == ("pytorchjobs", "x-master-0 x-worker-0", [], "x-master-0")


def test_each_group_of_a_leader_worker_set_is_a_gang():
    leaders = [member({f"{LWS}name": "x", f"{LWS}group-index": index}, name=f"x-{index}") for index in "01"]
    spec = {"replicas": 1, "leaderWorkerTemplate": {"size": 3, "workerTemplate": TEMPLATE}}
    assert found(leaders[1], source(**spec)) == ("leaderworkersets", "x-1 x-1-1 x-1-2", [], "x-1")
    assert found(leaders[0], source(**spec, startupPolicy="LeaderReady"))[2] == ["x-0-1", "x-0-2"]
    assert [groups.makes_more_pods(source(**spec), leader) for leader in leaders] == [True, False]


@pytest.mark.parametrize(
    ("labels", "resource"),
    [
        (KUEUE, ""),
        ({"pod-group.scheduling.sigs.k8s.io/name": "g", "pod-group.scheduling.sigs.k8s.io/min-available": "3"}, ""),
        ({"scheduling.x-k8s.io/pod-group": "g"}, "podgroups"),
        ({"scheduling.k8s.io/group-name": "g"}, "podgroups"),
        ({"scheduling.volcano.sh/group-name": "g"}, "podgroups"),
    ],
)
def test_the_labels_of_other_schedulers(labels, resource):
    assert found(member(labels), source(minMember=3)) == (resource, "* * *", [], "")
    assert not found(member(labels), source(minMember=3), False)


def test_volcano_takes_the_size_from_the_controller():
    replicas = source(annotations={"scheduling.volcano.sh/group-min-member": "2"}, replicas=5)
    assert found(member({}, "apps/v1/ReplicaSet", schedulerName="volcano"), replicas)[1] == "* *"


def test_an_earlier_run_under_the_same_name_does_not_shrink_a_group():
    assert [found(member(KUEUE), {}, None, [member(KUEUE)] * done)[1] for done in (1, 3)] == ["* *", "* * *"]


def test_bad_values_are_refused_by_name():
    with pytest.raises(RefusedError, match="pod-group-total-count is 'many'"):
        groups.clues(member(KUEUE | {"kueue.x-k8s.io/pod-group-total-count": "many"}), None)
    with pytest.raises(RefusedError, match=r'slurm-job\.hpk\.io/gang must be "true" or "false", not \'maybe\''):
        gang_choice({"gang": "maybe"})
    assert [gang_choice({"gang": word}) for word in ("True", '"yes"', "OFF", "")] == [True, True, False, None]
    assert [gang_choice({"pool": name}) for name in ("mine", "None")] == [False, None]


@pytest.mark.parametrize(
    ("owner", "expected"),
    [
        (source(), True),
        (source({"conditions": [{"type": "Failed", "status": "False"}]}), True),
        (None, False),
        (source(suspend=True), False),
        (source(runPolicy={"suspend": True}), False),
        (source(replicas=0), False),
        (source({"conditions": [{"type": "FailureTarget", "status": "True"}]}), False),
    ],
)
def test_whether_a_replacement_may_come(owner, expected):
    assert groups.makes_more_pods(owner, member({})) is expected


def test_who_is_missing():
    assert who_is_missing("Job x", Counter(["x-1", "x-3"]), 4).endswith("waits for 2 of its 4 pods: x-1, x-3")
    assert who_is_missing("pod group g", Counter([""]), 3).endswith("waits for 1 of its 3 pods")


def asks(cpus=1, gpus=0, flags="", memory=960, spec=None, **gang):
    limits = {"cpu": str(cpus), "memory": f"{memory}Mi"} | ({"nvidia.com/gpu": str(gpus)} if gpus else {})
    about = {"annotations": {"slurm-job.hpk.io/flags": flags}}
    request = job_request(
        pod(container(resources={"limits": limits}), metadata=about, **spec or {}), {}, Settings(), SITE
    )
    return replace(request, gang=Gang("g", (), "", **gang))


def one_job(requests):
    return gang_flags([(f"p{rank}", request) for rank, request in enumerate(requests)], SITE)


def on(host):
    return {"nodeSelector": {"kubernetes.io/hostname": host}}


NODES = "--ntasks-per-node=1"


@pytest.mark.parametrize(
    ("requests", "flags"),
    [
        ([asks(6)] * 4, "-n4 -c6 --mem-per-cpu=171M -t240"),
        ([asks(1), *[asks(6)] * 4], "-n2 -c13 --mem-per-cpu=237M -t240"),
        ([asks(1), *[asks(4, 2)] * 4], f"-p gpu -N2 -n2 {NODES} -c9 --mem=3072M --gres=gpu:4 -t240"),
        ([asks(1), *[asks(4, 1)] * 2], f"-p gpu -N1 -n1 {NODES} -c9 --mem=3072M --gres=gpu:2 -t240"),
        ([asks(16)] * 6, "-p wide -n6 -c16 --mem-per-cpu=64M -t120"),
        ([asks(apart=True)] * 3, f"-N3 -n3 {NODES} -c1 --mem=1024M -t240"),
        ([asks(together=True)] * 3, f"-N1 -n1 {NODES} -c3 --mem=3072M -t240"),
        ([asks(flags="--exclusive")] * 2, f"--exclusive -N2 -n2 {NODES} -c1 --mem=1024M -t240"),
        ([asks(spec=on("c2"))] * 2, f"-w c2 -N1 -n1 {NODES} -c2 --mem=2048M -t240"),
        ([asks(flags="-A lab -t5"), asks(flags="-q low -t9")], "-A lab -q low -n2 -c1 --mem-per-cpu=1024M -t9"),
        ([asks(spec={"activeDeadlineSeconds": 570})] * 2, "-n2 -c1 --mem-per-cpu=1024M -t11"),
    ],
)
def test_the_one_job(requests, flags):
    assert one_job(requests)[0] == parse_flags(flags)


@pytest.mark.parametrize(
    ("requests", "why"),
    [
        ([asks(1, 4)] * 3, r"partition gpu gives at most 2 such node\(s\), not 3"),
        ([asks(16, flags="-p main")] * 5, r"gives at most 4 such node\(s\), not 5"),
        ([asks(flags="-A a"), asks(flags="-A b")], "both --account=a and --account=b"),
        ([asks(spec=on("c1")), asks(spec=on("c2"))], "no node is selected by all"),
        ([asks(), asks(flags="-n2")], "ranks of its own"),
    ],
)
def test_groups_that_cannot_be_one_job(requests, why):
    with pytest.raises(NoGangError, match=why):
        one_job(requests)


SIZES = st.tuples(st.integers(1, 6), st.sampled_from([0, 0, 0, 1]), st.sampled_from([64, 960, 4000]))


@given(st.lists(SIZES, min_size=2, max_size=7), st.randoms(use_true_random=False))
def test_each_member_has_a_seat_of_its_own_however_slurm_spreads_the_tasks(members, random):
    requests = [asks(cpus, gpus, memory=memory) for cpus, gpus, memory in members]
    flags, seating = one_job(requests)
    tasks, cpus = int(flags["ntasks"]), int(flags["cpus-per-task"])
    spread = Counter(range(tasks) if "nodes" in flags else random.choices(range(3), k=tasks))
    memory, gpus = sizes.task_memory(flags, 1, cpus), tuple(range(sizes.gpu_count(flags)))
    nodes = [Booking(f"n{node}", 1000 * cpus * count, memory * count, gpus) for node, count in spread.items()]
    seats, booked = seat_bookings(seating, nodes), []
    for rank in random.sample(range(len(requests)), len(requests)):
        need = replace(Need.of(requests[rank]), place=f"p{rank}")
        (seat,) = free_seat(need, seats, booked)
        assert (seat.millicores, seat.memory, len(seat.gpus)) == (need.millicores, need.memory, need.gpus)
        booked.append(seat)
    assert not free_seat(need, seats, booked)
    for node in nodes:
        there = [seat for seat in booked if seat.node == node.node]
        given_gpus = [gpu for seat in there for gpu in seat.gpus]
        assert sum(seat.millicores for seat in there) <= node.millicores
        assert sum(seat.memory for seat in there) <= node.memory
        assert len(given_gpus) == len(set(given_gpus)) and set(given_gpus) <= set(node.gpus)


def test_neighbouring_ranks_share_a_node():
    nodes = [Booking(name, 12_000, 2052 << 20) for name in ("n1", "n2")]
    seats = seat_bookings(one_job([asks(6)] * 4)[1], nodes)
    assert [seats[f"p{rank}"][0].node for rank in range(4)] == ["n1", "n1", "n2", "n2"]

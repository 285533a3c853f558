"""Partitions, routes, selectors, pod affinity and the site's forms, as the flags that a pod's job gets."""

import math
import random
from dataclasses import replace

import pytest

from hpk.base.records import dumps
from hpk.config.settings import Settings
from hpk.controllers.placement import objection
from hpk.core.podspec.support import check_supported, support_warnings
from hpk.core.request import sizes
from hpk.core.request.affinity import Hosts, Neighbour, NoNodeError, hosts_for
from hpk.core.request.forms import site_flags
from hpk.core.request.job import NodeFacts, job_request, pool_request, timed_flags
from hpk.core.request.selectors import ANNOTATION, HOSTNAME, PRODUCT, compute_nodes, same_gpu, summary_labels
from hpk.model.cause import RefusedError
from hpk.model.flags import parse_flags
from hpk.model.site import Site, host_set, join_hosts
from hpk.slurm.site import read_site
from tests.unit.pods import container, plan_of, pod

NODES = """\
main*|4:00:00|32|64000|(null)|c[01-04]|old
main*|4:00:00|64|64000|(null)|c[05-08]|new,ib
debug|10:00|64|512000|gpu:a100:4|g1|(null)
long|7-00:00:00|32|64000|(null)|c[01-04]|old
big|4:00:00|64|512000|(null)|b1|new
huge|4:00:00|256|4096000|(null)|h1|new
gpu|1-00:00:00|64|256000|gpu:v100:2(S:0)|v[1-2]|old
gpu|1-00:00:00|64|512000|gpu:a100:4(S:0,1)|g[1-2]|new
mig|1-00:00:00|64|512000|gpu:a100_1g.5gb:7,gpu:a100_3g.20gb:2|m1|(null)
amd|1-00:00:00|64|512000|gpu:mi250x:8|r1|(null)
"""
SITE = read_site(NODES)
FLAGS, GPU = "slurm-job.hpk.io/flags", {"nvidia.com/gpu": "1"}
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
FEATURE, PARTITION = "feature.slurm.hpk.io/", "partition.slurm.hpk.io/"
PLAIN = parse_flags("-N1 -n1 -c1 --mem=576M")


def manifest(limits=None, own="", labels=None, annotations=None, **spec):
    about = {"annotations": {FLAGS: own} | (annotations or {}), "labels": labels or {}}
    return pod(container(resources={"limits": limits or {}}), metadata=about, **spec)


def request(slurm=None, site=SITE, facts=None, **fields):
    return job_request(manifest(**fields), {}, Settings.model_validate({"slurm": slurm or {}}), site, facts)


def flags(slurm=None, site=SITE, **fields):
    """Those that a plain pod would not have."""
    found = timed_flags(request(slurm, site, **fields), site)
    return {
        name: value for name, value in found.items() if name not in ("time", "signal") and PLAIN.get(name, 0) != value
    }


def affinity(*terms):
    def entries(term):
        return [{"key": key, "operator": operator, "values": values} for key, operator, *values in term]

    return {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": [{"matchExpressions": entries(each)} for each in terms]}}}


@pytest.mark.parametrize(
    ("fields", "partition", "why"),
    [
        ({}, None, ""),
        ({"limits": {"cpu": "64"}}, None, ""),
        ({"limits": {"cpu": "65"}}, "huge", "at most 64 CPUs on a node, not 65"),
        ({"limits": {"memory": "100Gi"}}, "big", "at most 62.5Gi of memory"),
        ({"own": "--mem=1T"}, "huge", "not 1Ti"),
        ({"limits": GPU}, "gpu", "has no GPUs"),
        ({"own": "--gpus=a100:1"}, "gpu", "has no a100 GPUs"),
        ({"limits": {"amd.com/gpu": "1"}}, "amd", ""),
        ({"own": "-t 5:00:00"}, "long", "at most 4h, not 5h"),
        ({"activeDeadlineSeconds": 86400}, "long", "at most 4h, not 1d"),
        ({"activeDeadlineSeconds": 86400 * 30}, None, ""),
        ({"own": "-w b1"}, "big", "lacks b1"),
        ({"limits": GPU, "own": "-p debug"}, "debug", ""),
        ({"limits": GPU, "own": "--reservation=course"}, None, ""),
    ],
)
def test_the_least_special_partition(fields, partition, why):
    found = request(**fields)
    assert (found.flags.get("partition"), found.misfit) == (partition, "")
    assert why in found.routed and (partition or not found.routed)


@pytest.mark.parametrize(
    ("rule", "slurm", "usable"),
    [
        ("AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL State=UP", {}, True),
        ("AllowGroups=staff,users", {}, True),
        ("AllowGroups=staff", {}, False),
        ("AllowAccounts=a,b", {}, False),
        ("AllowAccounts=a,b", {"account": "B"}, True),
        ("AllowAccounts=usual", {}, True),
        ("AllowAccounts=usual", {"flags": "-A other"}, False),
        ("DenyAccounts=usual", {}, False),
        ("AllowQos=special", {}, False),
        ("AllowQos=special", {"qos": "special"}, True),
        ("State=DOWN", {}, False),
        ("State=DRAIN", {}, False),
        ("Hidden=YES", {}, False),
        ("RootOnly=YES", {}, False),
        ("ReqResv=YES", {}, False),
        ("MinNodes=2", {}, False),
        ("MaxMemPerNode=1000", {}, False),
    ],
)
def test_only_partitions_that_the_user_may_use(rule, slurm, usable):
    site = replace(read_site(NODES, f"PartitionName=big {rule}"), groups=("users",), account="usual")
    assert flags(slurm, site, limits={"memory": "100Gi"})["partition"] == ("big" if usable else "huge")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"limits": {"memory": "9Ti"}}, "partition huge gives at most 3.9Ti of memory on a node, not 9Ti"),
        ({"own": "--gres=gpu:16"}, "partition amd gives at most 8 GPUs on a node, not 16"),
        ({"own": "-t 30-0"}, "allows a time of at most 4h, not 30d"),
        ({"own": "-N9"}, "partition main gives at most 8 such node(s), not 9"),
        ({"own": "-p main -G1"}, "partition main has no GPUs"),
    ],
)
def test_a_pod_that_fits_nowhere_says_which_limit_it_passes(fields, words):
    found = request(**fields)
    assert words in found.misfit and [warning.reason for warning in found.warnings] == ["DoesNotFit"]


ROUTES = [
    {"gpu_type": "a100", "flags": "-q ampere"},
    {"min_gpus": 2, "flags": "-q many --gres=gpu:v100:1"},
    {"min_memory": "32G", "flags": "-q memory"},
    {"min_time": "1d", "flags": "-q time"},
    {"labels": {"team": "x"}, "priority_class": "low", "flags": "-q both"},
    {"flavor": "Big", "flags": "-q flavor -c4 --mem=40G"},
]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"labels": {"team": "x"}}, ""),
        ({"labels": {"team": "x"}, "priorityClassName": "low"}, "-q both"),
        ({"nodeSelector": {PRODUCT: "NVIDIA-A100-PCIE-40GB"}}, "-q ampere -p gpu --gres=gpu:a100:1"),
        ({"limits": {"nvidia.com/gpu": "2"}}, "-q many -p gpu --gres=gpu:v100:2"),
        ({"own": "--mem=32G"}, "-q memory --mem=32G"),
        ({"own": "--mem=32G -q own"}, "-q own --mem=32G"),
        ({"activeDeadlineSeconds": 86400}, "-q time -p long"),
        ({"annotations": {"slurm-job.vk.io/flavor": "big"}}, "-q flavor -c4 --mem=40G"),
        (
            {"annotations": {"slurm-job.hpk.io/flavor": "big"}, "limits": {"cpu": "8", "memory": "50Gi"}},
            "-q flavor -c8 --mem=51264M",
        ),
    ],
)
def test_routes(fields, expected):
    assert flags({"routes": ROUTES}, **fields) == parse_flags(expected)


def test_a_pool_is_routed_too():
    slurm = Settings.model_validate({"slurm": {"routes": ROUTES}}).slurm
    found = timed_flags(pool_request("pool", parse_flags("--gres=gpu:a100:1"), slurm), SITE)
    assert (found["qos"], found["partition"], found["nodes"]) == ("ampere", "gpu", "1")


def is_schedulable(**fields):
    nodes = compute_nodes(SITE, Settings())
    labels = summary_labels(nodes) | {HOSTNAME: "hpk-kubelet", "zone": "a"}
    about = {"name": "hpk-kubelet", "labels": labels, "annotations": {ANNOTATION: dumps(nodes).decode()}}
    return not objection(manifest(**fields), {"metadata": about, "spec": {}})


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"nodeSelector": {HOSTNAME: "hpk-kubelet", "zone": "a"}}, ""),
        ({"nodeSelector": {HOSTNAME: "c02"}}, "-w c02"),
        ({"nodeSelector": {HOSTNAME: "b1"}}, "-p big"),
        ({"nodeSelector": {FEATURE + "ib": "true"}}, "-C ib"),
        ({"nodeSelector": {FEATURE + "ib": "true"}, "own": "-C new"}, "-C 'new&ib'"),
        ({"nodeSelector": {PARTITION + "long": "true"}}, "-p long"),
        ({"nodeSelector": {"nvidia.com/gpu.present": "true"}}, "-p gpu --gres=gpu:1"),
        ({"nodeSelector": {"amd.com/gpu.present": "true"}}, "-p amd --gres=gpu:1"),
        ({"nodeSelector": {PRODUCT: "Tesla-V100-SXM2-32GB"}, "limits": GPU}, "-p gpu --gres=gpu:v100:1"),
        ({"limits": {"nvidia.com/mig-3g.20gb": "2"}}, "-p mig --gres=gpu:a100_3g.20gb:2"),
        ({"affinity": affinity([(PRODUCT, "In", "a100", "v100")])}, "-p gpu --gres=gpu:1"),
        ({"affinity": affinity([(PRODUCT, "NotIn", "v100")]), "limits": GPU}, "-p gpu --gres=gpu:a100:1"),
        ({"affinity": affinity([(HOSTNAME, "In", "c01", "c02")])}, "-x c[03-08]"),
        ({"affinity": affinity([(HOSTNAME, "NotIn", "c01")])}, "-x c01"),
        ({"affinity": affinity([(FEATURE + "old", "DoesNotExist")])}, "-x c[01-04]"),
        ({"affinity": affinity([(FEATURE + "ib", "Exists")], [(HOSTNAME, "In", "c01")])}, "-x c[02-04]"),
        ({"affinity": affinity([("zone", "In", "b")], [(HOSTNAME, "In", "c01")])}, "-w c01"),
        ({"affinity": affinity([("zone", "In", "a")], [(HOSTNAME, "In", "c01")])}, ""),
    ],
)
def test_selectors_are_scheduled_and_become_flags(fields, expected):
    assert is_schedulable(**fields)
    assert flags(facts=NodeFacts({"zone": "a", HOSTNAME: "hpk-kubelet"}), **fields) == parse_flags(expected)


@pytest.mark.parametrize(
    "selector",
    [
        {HOSTNAME: "c09"},
        {PRODUCT: "NVIDIA-A10"},
        {FEATURE + "absent": "true"},
        {FEATURE + "ib": "true", FEATURE + "old": "true"},
        {PARTITION + "main": "true", "nvidia.com/gpu.present": "true"},
    ],
)
def test_a_selector_that_no_one_node_meets_is_unschedulable(selector):
    assert not is_schedulable(nodeSelector=selector)


def test_a_selector_wins_over_the_settings_and_not_over_an_annotation():
    selector = {PARTITION + "big": "true"}
    assert flags({"partition": "main", "constraint": "old"}, nodeSelector=selector) == {"partition": "big"}
    with pytest.raises(RefusedError, match="partition main has no node that the pod selects"):
        request(own="-p main", nodeSelector=selector)


def test_a_mig_slice_reaches_its_container():
    one = manifest({"nvidia.com/mig-1g.5gb": "1"})
    assert plan_of(one).containers[0].gpus == {"nvidia.com/gpu": 1} and not support_warnings(one, joined=False)
    assert flags(site=Site(), limits={"nvidia.com/mig-1g.5gb": "1"}) == {"gres": "gpu:1g.5gb:1"}
    with pytest.raises(RefusedError, match="one kind of MIG"):
        check_supported(manifest({"nvidia.com/mig-1g.5gb": "1", **GPU}), joined=False)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("a100_80gb", "NVIDIA-A100-SXM4-80GB", True),
        ("a100-40", "NVIDIA-A100-SXM4-80GB", False),
        ("rtx2080ti", "NVIDIA-GeForce-RTX-2080-Ti", True),
        ("l4", "NVIDIA-L40S", False),
        ("nvidia", "NVIDIA-L40S", False),
    ],
)
def test_gpu_names(one, other, same):
    assert same_gpu(one, other) == same


def site_with(rules, config="", nodes="p*|4:00:00|32|64000|gpu:4|g1|\np*|4:00:00|32|64000|(null)|c[1-3]|"):
    return read_site(nodes, f"PartitionName=p {rules}", config)


PER_CPU, NO_MEMORY, NO_GPUS = {"memory_form": "mem-per-cpu"}, {"memory_form": "none"}, {"gpu_form": "none"}
WHOLE = "OverSubscribe=EXCLUSIVE"


@pytest.mark.parametrize(
    ("slurm", "rules", "given", "expected"),
    [
        ({}, "", "-n40 --mem-per-cpu=1G", "-N2-4 --use-min-nodes -n40 --mem-per-cpu=1G"),
        ({"rest_url": "http://login"}, "", "-n40", "-N2 -n40"),
        ({}, "MaxNodes=1", "-n400 --overcommit", "-N1 -n400 --overcommit"),
        ({}, WHOLE, "-N1 -n2 --mem-per-cpu=8G", "-N1 -n2 --mem=16384M"),
        ({}, "", "-n6 --ntasks-per-node=2", "-N3 -n6 --ntasks-per-node=2"),
        ({}, "", "-w c[1-2]", "-N2 -w c[1-2]"),
        (PER_CPU, "", "-c3 --mem=1G", "-N1 -c3 --mem-per-cpu=342M"),
        (PER_CPU, "", "-N2 -n3 --mem=1G", "-N2 -n3 --mem-per-cpu=1024M"),
        (PER_CPU, "", "-G2 --mem-per-gpu=1G", "-N1 -G2 --mem-per-cpu=2048M"),
        (PER_CPU, "MaxMemPerCPU=2000", "--mem=5000", "-N1 -c3 --mem-per-cpu=1667M"),
        (PER_CPU, WHOLE, "--mem=32G", "-N1 --mem-per-cpu=1024M"),
        (NO_MEMORY, WHOLE, "--mem=32G", "-N1"),
        (NO_MEMORY, "DefMemPerCPU=2000", "-c2 --mem=9000", "-N1 -c5"),
        (NO_MEMORY, "DefMemPerCPU=2000", "--mem=0", "-N1 --exclusive"),
        (NO_MEMORY, "DefMemPerCPU=2000 SelectTypeParameters=CR_CORE", "--mem=9000", "-N1"),
        (NO_GPUS, "", "--gres=gpu:2,tmp:1", "-N1 --gres=tmp:1 --exclusive -x c[1-3]"),
        (NO_GPUS, WHOLE, "-G2 --cpus-per-gpu=4 --mem-per-gpu=1G", "-N1 -n1 -c8 --mem=2048M -x c[1-3]"),
        ({"gpu_form": "gpus"}, "", "--gres=gpu:2", "-N1 --gpus=2"),
    ],
)
def test_forms(slurm, rules, given, expected):
    settings = Settings.model_validate({"slurm": slurm}).slurm
    assert site_flags(parse_flags(given), settings, site_with(rules)) == parse_flags(expected)


def test_hpk_refuses_what_slurm_would_run_without_its_needs():
    with pytest.raises(RefusedError, match="at most 1000Mi of memory"):
        request(NO_MEMORY, site_with("", "DefMemPerNode           = 1000"), limits={"memory": "2Gi"})
    with pytest.raises(RefusedError, match="at most 4 GPUs"):
        request(NO_GPUS, site_with(WHOLE), limits={"nvidia.com/gpu": "8"})


def test_a_site_that_tells_slurm_of_neither_gpus_nor_memory():
    nodes = "normal*|2-00:00:00|128|1|(null)|c[1-9]|(null)\ngpu-a100|2-00:00:00|128|1|(null)|g[1-9]|(null)"
    site = read_site(nodes, "PartitionName=normal\nPartitionName=gpu-a100", "SelectType    = select/linear")
    for fields in ({"limits": GPU | {"memory": "9Gi"}}, {"nodeSelector": {PRODUCT: "NVIDIA-A100-PCIE-40GB"}}):
        assert flags(NO_GPUS | NO_MEMORY, site, **fields) == {"partition": "gpu-a100"}
        assert request(NO_GPUS | NO_MEMORY, site, **fields).resources.gpus == 1


def test_every_form_gives_a_pod_at_least_its_memory():
    chance, accepted = random.Random(1), 0
    for _ in range(500):
        rate, most, whole = chance.choice([256, 2000]), chance.choice([0, 2000]), chance.random() < 0.3
        site = site_with(f"DefMemPerCPU={rate} MaxMemPerCPU={most} {WHOLE * whole}")
        megabytes, tasks = chance.randint(1, 70000), chance.choice([1, 1, 3])
        limits = {"memory": f"{megabytes}Mi", "cpu": str(chance.randint(1, 8))}
        try:
            made = request(chance.choice([PER_CPU, NO_MEMORY]), site, limits=limits, own=f"-n{tasks}")
        except RefusedError:
            continue
        if not made.misfit:
            accepted += 1
            found = timed_flags(made, site)
            on_a_node = math.ceil(tasks / min(sizes.node_counts(found)))
            cpus = 32 if whole else on_a_node * sizes.count(found, "cpus-per-task")
            per_cpu = int(found.get("mem-per-cpu", f"{rate}M")[:-1])
            assert "mem" not in found and on_a_node * megabytes <= cpus * per_cpu <= 64000, found
            assert cpus <= 32 and per_cpu <= (most or per_cpu), found
    assert accepted > 150


def test_a_request_that_was_accepted_can_be_submitted():
    chance, accepted = random.Random(4), 0
    names = ["mem", "mem-per-cpu", "mem-per-gpu", "cpus-per-task", "cpus-per-gpu", "ntasks", "nodes", "gpus", "gres"]
    names += ["gpus-per-task", "ntasks-per-node", "ntasks-per-gpu", "tres-per-task", "nodelist", "exclude", "time"]
    names += ["constraint", "partition"]
    values = ["0", "1", "3", "999999999", "4g", "2-4", "gpu:2", "gpu:0", "cpu=0", "c[01-02]", "c[1-]", "big", "[a", ""]
    for _ in range(1500):
        own = " ".join(f"--{name}={chance.choice(values)}" for name in chance.sample(names, 3))
        slurm = chance.choice([{}, PER_CPU, NO_MEMORY]) | chance.choice([{}, NO_GPUS, {"gpu_form": "gpus"}])
        selector = chance.choice([{}, {}, {PRODUCT: "a100"}, {FEATURE + "new": "true"}])
        try:
            made = request(slurm | {"routes": ROUTES}, chance.choice([SITE, Site()]), own=own, nodeSelector=selector)
        except RefusedError:
            continue
        accepted += 1
        assert "nodes" in timed_flags(made, SITE), own
    assert accepted > 200


def test_host_lists_survive_a_round_trip():
    chance = random.Random(2)
    for _ in range(200):
        names = {f"{chance.choice(['n', 'r1c', ''])}{chance.randint(0, 12):0{chance.randint(1, 3)}}" for _ in range(20)}
        assert host_set(join_hosts(names | {"login"})) == names | {"login"}


def test_damaged_listings_are_read_without_an_error():
    chance = random.Random(3)
    rules = "PartitionName=main MaxMemPerCPU=10 AllowGroups=a,b MinNodes=0 State=UP"
    for _ in range(300):
        texts = [list(text) for text in (NODES, rules)]
        for text in texts * 4:
            text[chance.randrange(len(text))] = chance.choice("|*[]-,:=( \n²9")
        site = read_site(*map("".join, texts))
        assert all(each.kinds for each in site.partitions) and summary_labels(compute_nodes(site, Settings()))


def member(app, kind="", to="", namespace="ns", **term):
    term |= {"topologyKey": HOSTNAME, "labelSelector": {"matchLabels": {"app": to}}}
    about = {"labels": {"app": app}, "namespace": namespace}
    return pod(metadata=about, affinity={kind: {REQUIRED: [term]}} if kind else {})


APART, TOGETHER = member("db", "podAntiAffinity", "db"), member("db", "podAffinity", "db")


@pytest.mark.parametrize(
    ("own", "others", "expected"),
    [
        (APART, [(APART, "a"), (member("db"), "b"), (member("web"), "")], ("", "a,b")),
        (APART, [(APART, "a"), (APART, "")], "waiting for Slurm"),
        (member("db"), [(APART, "a")], ("", "a")),
        (APART, [(member("db", namespace="other"), "a")], ("", "")),
        (member("x", "podAntiAffinity", "db", namespaceSelector={}), [(member("db", namespace="o"), "a")], ("", "a")),
        (TOGETHER, [], ("", "")),
        (TOGETHER, [(TOGETHER, "")], "waiting for Slurm"),
        (TOGETHER, [(TOGETHER, ""), (TOGETHER, "a")], ("a", "")),
        (member("web", "podAffinity", "db"), [], "no compute node"),
        (member("web", "podAffinity", "db"), [(member("db", "podAntiAffinity", "web"), "a")], "no compute node"),
    ],
)
def test_pod_affinity(own, others, expected):
    neighbours = [Neighbour(other, host_set(hosts)) for other, hosts in others]
    if isinstance(expected, str):
        with pytest.raises(NoNodeError, match=expected):
            hosts_for(own, neighbours, lambda name: {})
    else:
        assert hosts_for(own, neighbours, lambda name: {}) == Hosts(*map(host_set, expected))


def test_other_pods_nodes_become_flags():
    assert flags(facts=NodeFacts(hosts=Hosts(only=host_set("v2")))) == parse_flags("-p gpu -w v2")
    assert flags(facts=NodeFacts(hosts=Hosts(avoid=host_set("c01"))), own="-x c02") == parse_flags("-x c[01-02]")
    with pytest.raises(NoNodeError):
        request(facts=NodeFacts(hosts=Hosts(avoid=host_set("c[01-08]"))))


def test_what_is_ignored_gives_a_warning():
    rules = {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{}]},
        "podAntiAffinity": {REQUIRED: [{"topologyKey": "topology.kubernetes.io/zone"}, {"topologyKey": HOSTNAME}]},
    }
    warnings = support_warnings(pod(affinity=rules, topologySpreadConstraints=[{}]), joined=False)
    assert [each.reason for each in warnings] == ["IgnoredField"] * 3


@pytest.mark.parametrize("rule", ["Hidden=YES", "AllowAccounts=parent", "AllowQos=special", "State=DOWN"])
def test_a_partition_that_is_selected_by_its_label_is_for_slurm_to_judge(rule):
    site = read_site(NODES, f"PartitionName=big {rule}")
    assert flags(site=site, nodeSelector={PARTITION + "big": "true"}) == {"partition": "big"}


def test_a_pod_that_selects_a_node_of_a_hidden_partition_does_not_run_elsewhere():
    with pytest.raises(RefusedError, match="partition big is hidden"):
        request(site=read_site(NODES, "PartitionName=big Hidden=YES"), nodeSelector={HOSTNAME: "b1"})


def test_a_hostname_label_from_the_settings_is_no_compute_node():
    settings = Settings.model_validate({"node": {"labels": {HOSTNAME: "mine"}}})
    assert not job_request(manifest(nodeSelector={HOSTNAME: "mine"}), {}, settings, SITE).only_hosts


@pytest.mark.parametrize("given", ["--gres=gpu:0", "--gpus=0", "--gres=none"])
def test_a_route_does_not_take_a_pods_gpu_away(given):
    assert flags({"routes": [{"flags": given}]}, limits=GPU) == {"partition": "gpu", "gres": "gpu:1"}


def test_a_reservation_gives_no_node_without_gpus_where_slurm_is_not_told_of_them():
    found = flags(NO_GPUS | {"reservation": "course"}, limits=GPU)
    assert found == parse_flags("--reservation=course --exclusive -x b1,c[01-08],h1")


def test_tasks_may_spread_over_small_nodes_although_one_large_node_would_do():
    site = read_site("p*|4:00:00|64|64000|(null)|big|\np*|4:00:00|32|64000|(null)|c[1-9]|")
    assert flags(site=site, own="-n64")["nodes"] == "1-10"


def test_a_file_of_nodes_is_not_counted_as_one_node():
    assert "nodes" not in timed_flags(request(own="--nodelist=./hosts"), SITE)


def test_the_general_default_memory_holds_where_scontrol_withholds_the_partitions():
    site = read_site(NODES, "", "DefMemPerCPU = 1000")
    assert flags(NO_MEMORY, site, own="--mem=8000M") == {"cpus-per-task": "8"}

import math
import random

import pytest

from hpk.config.settings import Settings
from hpk.core.request.job import job_request, timed_flags
from hpk.model.cause import RefusedError
from hpk.model.flags import parse_flags
from hpk.model.site import Partition, Site

SITE = Site(partitions=(Partition("main", True, 4 * 3600, 64 << 30), Partition("debug", False, 300, 8 << 30)))
OURS = "slurm-job.hpk.io/"


def container(requests=None, limits=None, **fields):
    return {"name": "main", "resources": {"requests": requests or {}, "limits": limits or {}}, **fields}


def request(annotations=None, namespace=None, settings=None, **spec):
    pod = {"metadata": {"name": "web", "annotations": annotations or {}}, "spec": {"containers": [container()], **spec}}
    return job_request(pod, namespace or {}, Settings.model_validate({"slurm": settings or {}}), SITE)


def flags(*arguments, **spec):
    return timed_flags(request(*arguments, **spec), SITE)


def test_a_plain_pod():
    assert flags() == parse_flags("-N1 -n1 -c1 --mem=576M -t240") | {"signal": "B:USR2@35"}


def test_resources_are_summed_as_kubernetes_sums():
    sidecar = container({"cpu": "500m"}, {"memory": "100Mi"}, restartPolicy="Always")
    found = flags(
        initContainers=[container({"cpu": "2", "memory": "1Gi"}), sidecar, container({"cpu": "1600m"})],
        containers=[container({"cpu": "250m", "memory": "1Gi"}), container({"memory": "1Mi"})],
    )
    assert (found["cpus-per-task"], found["mem"]) == ("3", f"{100 + 1024 + 512 + 64}M")
    found = flags(resources={"requests": {"cpu": "4"}, "limits": {"memory": "2Gi"}})
    assert (found["cpus-per-task"], found["mem"]) == ("4", "2112M")


@pytest.mark.parametrize(
    ("text", "tasks", "nodes"),
    [
        ("-n4", 4, 1),
        ("-N2", 2, 2),
        ("-N2 --tasks-per-node=3", 6, 2),
        ("-w n[1-3]", 3, 3),
        ("-G2 --ntasks-per-gpu=2", 4, 1),
    ],
)
def test_cpu_and_memory_are_for_each_rank(text, tasks, nodes):
    found = request({OURS + "flags": text}, containers=[container({"cpu": "2"}, {"memory": "1Gi"})])
    assert (found.tasks, found.nodes) == (tasks, nodes)
    # Each rank has 32 MiB for its launcher, and the ranks of a node share the agent's 64.
    memory = math.ceil(math.ceil(1024 + 32 + 64 / (tasks // nodes)) / 2)
    assert found.flags == parse_flags(f"-c2 --mem-per-cpu={memory}M {text}")


@pytest.mark.parametrize(
    ("annotations", "spec", "time", "signal"),
    [
        ({}, {"activeDeadlineSeconds": 600}, "11", None),
        ({}, {"activeDeadlineSeconds": 5, "terminationGracePeriodSeconds": 1}, "1", None),
        ({OURS + "partition": "debug"}, {}, "5", "B:USR2@35"),
        ({OURS + "partition": "debug"}, {"activeDeadlineSeconds": 600}, "5", "B:USR2@35"),
        ({OURS + "flags": "-p debug -t 1:00:00"}, {"activeDeadlineSeconds": 60}, "60", "B:USR2@35"),
        ({OURS + "time": "1"}, {}, "1", "B:USR2@15"),
        ({OURS + "time": "2h"}, {"terminationGracePeriodSeconds": 600}, "120", "B:USR2@605"),
        ({OURS + "time": "UNLIMITED"}, {}, "UNLIMITED", None),
    ],
)
def test_the_time_limit_and_its_warning(annotations, spec, time, signal):
    found = flags(annotations, **spec)
    assert (found["time"], found.get("signal")) == (time, signal)


@pytest.mark.parametrize(
    ("settings", "text", "expected"),
    [
        ({}, "", {"gres": "gpu:2"}),
        ({"gpu_type": " a100 "}, "", {"gres": "gpu:a100:2"}),
        ({"gpu_form": "--GPUS", "gpu_type": "mi250"}, "", {"gpus": "mi250:2"}),
        ({"gpu_form": "gpus"}, "-N2", {"gpus-per-node": "2"}),
        ({}, "--gpus=v100:2", {"gpus": "v100:2"}),
    ],
)
def test_gpus(settings, text, expected):
    found = request({OURS + "flags": text}, {}, settings, containers=[container({}, {"amd.com/gpu": "2"})])
    assert {name: value for name, value in found.flags.items() if name[0] == "g"} == expected
    assert (found.gpus, found.gpu_count) == ({"amd.com/gpu": 2}, 2)


@pytest.mark.parametrize("prefix", [OURS, "slurm.hpk.io/", "slurm-job.knoc.io/", "slurm-job.vk.io/"])
def test_each_spelling_of_flags(prefix):
    found = request({prefix + "flags": "-p debug"})
    assert (found.flags["partition"], found.warnings) == ("debug", ())


def test_pod_over_namespace_over_settings():
    found = request(
        {OURS + "qos": " pod\n", OURS + "constraint": "a", OURS + "flags": "-C b", "slurm-job.vk.io/mpi-flags": "-x A"},
        {OURS + "flags": "-q ns -A ns --mem-per-cpu=1G", OURS + "pool": "big"},
        {"account": "set", "partition": "main", "flags": ["--nice=5", "-L x"]},
    )
    assert found.flags == parse_flags("-n1 -c1 -q pod -A ns -C b -p main --nice=5 -L x --mem-per-cpu=1G")
    assert (found.annotations["pool"], found.annotations["mpiexec-flags"]) == ("big", "-x A")


def test_warnings_name_our_annotation():
    given = {OURS + "flag": "", "slurm-job.vk.io/pre-exec": "", OURS + "id": "1", "example.com/flags": ""}
    typo, foreign = request(given).warnings
    assert f"did you mean {OURS}flags?" in typo.message
    assert "pre-exec" in foreign.message and OURS in foreign.message


@pytest.mark.parametrize(
    ("annotations", "namespace", "named"),
    [
        ({"slurm.hpk.io/flags": "--wrap x"}, {}, "slurm.hpk.io/flags: --wrap"),
        ({}, {OURS + "flags": "-o x"}, "Namespace.*--output"),
        ({OURS + "time": "soon"}, {}, "--time=soon"),
        ({OURS + "flags": "--ntasks={{inputs.cpus}}"}, {}, "--ntasks="),
    ],
)
def test_refusals(annotations, namespace, named):
    with pytest.raises(RefusedError, match=named):
        request(annotations, namespace)


def test_settings_read_as_sbatch_would_and_survive_a_round_trip():
    settings = Settings.model_validate({"slurm": {"time": "30", "memory": "2048"}})
    assert (settings.slurm.time, settings.slurm.memory) == (1800, 2 << 30)
    assert Settings.model_validate_json(settings.model_dump_json()) == settings
    with pytest.raises(ValueError, match="--array"):
        Settings.model_validate({"slurm": {"flags": "--array=1-2"}})


@pytest.mark.parametrize("source", ["settings", "namespace", "pod"])
@pytest.mark.parametrize(
    ("text", "cpus", "megabytes"),
    [
        ("", 1, 576),
        ("--mem=4G", 1, 4096),
        ("--mem=4096", 1, 4096),
        ("--mem 4g -c3", 3, 4096),
        ("--mem=0", 1, 65536),
        ("--mem=0 -p main,debug -n2", 1, 4096),
        ("--mem=1T", 1, 1 << 20),
        ("--mem-per-cpu=1G -c3", 3, 3072),
        ("--mem-per-cpu=1G --tres-per-task=cpu=2", 2, 2048),
        ("--mem-per-gpu=8G --gres=gpu:2", 1, 16384),
        ("--cpus-per-gpu=4 -G2 --mem-per-cpu=100", 8, 800),
        ("-n4", 1, 512 + 32 + 64 // 4),
        ("-N2 -n8 --mem=4G", 1, 1024),
        ("-N2 -n4 -G4 --cpus-per-gpu=3 --mem-per-gpu=1G", 3, 1024),
        ("-N2 -n4 --gpus-per-node=1 --cpus-per-gpu=4 --mem-per-gpu=1G", 2, 512),
        ("-n4 --gpus-per-task=2 --mem-per-gpu=1G", 1, 2048),
    ],
)
def test_a_missing_limit_is_the_tasks_part_of_the_job(source, text, cpus, megabytes):
    given = {source: {"flags" if source == "settings" else OURS + "flags": text}}
    found = request(given.get("pod"), given.get("namespace"), given.get("settings"))
    assert found.default_limits() == {"cpu": cpus, "memory": megabytes << 20}


def test_a_pool_books_by_the_pods_own_flags_only():
    by_settings = request(settings={"flags": "--mem=4G -c2"}).resources
    assert (by_settings.pool_millicores, by_settings.pool_memory) == (0, 128 << 20)
    by_pod = request({OURS + "flags": "--mem=4G -c2 -n2"}).resources
    assert (by_pod.pool_millicores, by_pod.pool_memory) == (2000, 2 << 30)


@pytest.mark.parametrize(("text", "fixed"), [("-n4", False), ("-N1", True), ("-w n[1-2]", True), ("-w n1", False)])
def test_whether_the_node_count_was_asked_for(text, fixed):
    assert request({OURS + "flags": text}).resources.nodes_are_fixed == fixed


def test_a_sites_template_keeps_its_names():
    job = request({OURS + "flags": "-N2 -n4 --mem=1G"}, containers=[container({"cpu": "250m"}, {"amd.com/gpu": "1"})])
    assert (job.tasks, job.nodes, job.gpus, job.gpu_count) == (4, 2, {"amd.com/gpu": 1}, 1)
    assert (job.millicores, job.pool_memory) == (250, 512 << 20)


def test_any_flags_are_refused_or_give_usable_limits():
    chance, accepted = random.Random(1), 0
    names = ["mem", "mem-per-cpu", "mem-per-gpu", "cpus-per-task", "cpus-per-gpu", "ntasks", "nodes", "gpus", "gres"]
    names += ["gpus-per-task", "ntasks-per-node", "ntasks-per-gpu", "tres-per-task"]
    values = ["0", "1", "2", "3", "7", "4g", "1.5T", "2-4", "gpu:2", "cpu=0", "x", "²", ""]
    for _ in range(2000):
        text = " ".join(f"--{name}={chance.choice(values)}" for name in chance.sample(names, 3))
        try:
            limits = request({OURS + "flags": text}).default_limits()
        except RefusedError:
            continue
        accepted += 1
        assert limits["cpu"] >= 1 and limits["memory"] > 0, text
    assert accepted > 200

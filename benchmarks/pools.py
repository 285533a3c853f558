"""Pods in a pool: how fast they start, how that holds for thousands, and what they leave on the login node."""

import contextlib
import functools
import itertools
import shlex
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import processes
from benchmarks.cluster import JOB_ID, Cluster, pod_manifest
from benchmarks.measure import Row, Sample, interleave, seconds
from hpk.base.errors import HpkError
from hpk.base.records import Json

CONCURRENCY = 4
_SLURM_PROGRAMS = "sacct", "sacctmgr", "sbatch", "scancel", "scontrol", "sinfo", "squeue", "srun"
_numbers = itertools.count()


def start(quick: bool) -> list[Row]:
    """One and 200 `true` pods in a pool, forked and as steps, beside as many `srun apptainer exec IMAGE true`."""
    many, rows = 8 if quick else 200, []
    with _with_pool("fork") as forking, _with_pool("step") as stepping:
        clusters, image = {"fork": forking, "step": stepping}, forking.image()
        parts = {way: cluster.pids() for way, cluster in clusters.items()}
        spent = {way: Counter[str]() for way in ("fork", "step", "srun")}

        def measure(way: str, count: int) -> float:
            forking.settle(jobs=2)
            if count > 1:  # Events trail a burst, and must not slow the next measurement.
                processes.wait_until_quiet([each["kubelet"] for each in parts.values()])
            with _counting(spent[way] if count > 1 else Counter(), parts.get(way, {})):
                return _pods(clusters[way], count) if way in clusters else _srun(forking, image, count)

        def compare(count: int, rounds: int) -> dict[str, Sample]:
            return interleave({way: functools.partial(measure, way, count) for way in spent}, rounds)

        one, rounds = compare(1, 2 if quick else 15), 1 if quick else 2
        burst = compare(many, rounds)
    for name, times, way, most in (
        ("a `true` pod in a pool, forked", one, "fork", 0.5),
        ("a `true` pod in a pool, as a step", one, "step", 1.5),
        (f"{many} pods in a pool, {CONCURRENCY} at a time, forked", burst, "fork", 0.7),
        (f"{many} pods in a pool, {CONCURRENCY} at a time, as steps", burst, "step", 1.3),
    ):
        met = times[way].median <= most * times["srun"].median
        rows.append(Row(name, "s", times[way], times["srun"], f"at most {most} times srun", met))
    for way, shares in spent.items():
        for part, total in shares.most_common():
            rows.append(Row(f"CPU time for each, `{way}`: {part}", "ms", Sample([total / many / rounds * 1000])))
    return rows


def scale(quick: bool) -> list[Row]:
    """500 and then 5,000 forked `true` pods through one pool, with every call of a Slurm program counted."""
    few, many = (4, 12) if quick else (500, 5000)
    with _with_pool("fork", _log_slurm_calls) as cluster:
        calls = cluster.home / "calls"
        each_of_few = Sample([_pods(cluster, few) / few * 1000])
        processes.wait_until_quiet([cluster.pids()["kubelet"]])
        calls.write_text("")
        taken = _pods(cluster, many)
        rate = len(calls.read_text().splitlines()) / taken * 60
    each = Sample([taken / many * 1000])
    name, met = f"the time for each of {many:,} forked pods", each.median <= 1.2 * each_of_few.median
    return [
        Row(name, "ms", each, each_of_few, f"at most 1.2 times that at {few}", met),
        Row("Slurm calls meanwhile", "a minute", Sample([rate]), target="10 or fewer", met=rate <= 10),
    ]


def tasks(quick: bool) -> list[Row]:
    """The user's processes and threads on the login node, with 200 pods running as steps of a pool and with none."""
    count, small = 8 if quick else 200, {"requests": {"cpu": "10m"}}
    with Cluster("pools.memory=1M") as cluster:
        cluster.hpk("pool", "start", "--nodes=2", "--cpus-per-task=2", "--mem=8G")
        _pods(cluster, 1)
        idle = _tasks_at_rest(cluster)
        manifests = [pod_manifest(f"s{number}", "sleep", "3600", resources=small) for number in range(count)]
        _check_pooled(cluster.run_pods(manifests, "Running")[1])
        more = _tasks_at_rest(cluster) - idle
    name = f"tasks on the login node with {count} pooled pods running, above the {idle} when idle"
    return [Row(name, "tasks", Sample([more]), target="10 or fewer", met=more <= 10)]


@contextlib.contextmanager
def _with_pool(launch: str, prepare: Callable[[Cluster], None] = lambda cluster: None) -> Iterator[Cluster]:
    """A cluster with a pool that has run one pod."""
    with Cluster(f"pools.launch={launch}", "pools.idle=1h", start=False) as cluster:
        prepare(cluster)
        cluster.up()
        cluster.hpk("pool", "start", f"--cpus-per-task={CONCURRENCY}", "--mem=4G")
        _pods(cluster, 1)
        yield cluster


def _log_slurm_calls(cluster: Cluster) -> None:
    """Jobs inherit the PATH, so the calls of the pool's own job count too."""
    folder, calls = cluster.home / "slurm-bin", shlex.quote(str(cluster.home / "calls"))
    folder.mkdir()
    for name in _SLURM_PROGRAMS:
        if program := shutil.which(name):
            (folder / name).write_text(f'#!/bin/sh\necho {name} >>{calls}\nexec {shlex.quote(program)} "$@"\n')
            (folder / name).chmod(0o755)
    cluster.environment["PATH"] = f"{folder}:{cluster.environment['PATH']}"


@contextlib.contextmanager
def _counting(spent: Counter[str], parts: dict[str, int]) -> Iterator[None]:
    """Add the CPU seconds of the whole machine, and of each part of the control plane that has a share worth naming."""

    def read() -> dict[str, float]:
        named = {name: processes.cpu_seconds([parts[name]]) for name in parts if name != "coredns"}
        return named | {"the whole machine": processes.machine_cpu_seconds()}

    before = read()
    yield
    spent.update({name: value - before[name] for name, value in read().items()})


def _tasks_at_rest(cluster: Cluster) -> int:
    processes.wait_until_quiet([cluster.pids()["kubelet"]])
    return processes.own_tasks()


def _pods(cluster: Cluster, count: int) -> float:
    one_cpu = {"requests": {"cpu": "1"}}
    manifests = [pod_manifest(f"p{next(_numbers)}", "true", resources=one_cpu) for _ in range(count)]
    taken, pods = cluster.run_pods(manifests)
    _check_pooled(pods)
    return taken


def _check_pooled(pods: list[Json]) -> None:
    if not all("." in pod["metadata"]["annotations"][JOB_ID] for pod in pods):
        raise HpkError("a pod got a job of its own instead of a place in the pool")


def _srun(cluster: Cluster, image: Path, count: int) -> float:
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        commands = [("srun", "apptainer", "exec", image, "true")] * count
        return seconds(lambda: list(threads.map(lambda command: cluster.run(*command), commands)))

"""How long a cluster and a pod take to start."""

import itertools
import json
import shlex
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.cluster import JOB_ID, Cluster, pod_manifest, wait_until
from benchmarks.measure import Row, Sample, interleave, seconds
from hpk.base.errors import HpkError

CONCURRENCY = 4
_numbers = itertools.count()


def up(quick: bool) -> list[Row]:
    """`hpk up` of a new cluster, with the tools installed."""
    times = []
    for _ in range(1 if quick else 3):
        with Cluster(start=False) as cluster:
            times.append(seconds(cluster.up))
    sample = Sample(times)
    return [Row("`hpk up`", "s", sample, target="8 s or less", met=sample.median <= 8)]


def job(quick: bool) -> list[Row]:
    """A `true` pod as its own job, beside sbatch of `apptainer exec IMAGE true`."""
    with Cluster() as cluster:
        image = cluster.image()
        times = _compare(cluster, lambda: _pods(cluster, 1), lambda: _sbatch(cluster, image), 2 if quick else 31)
    met = times[0].median - times[1].median <= 0.4
    return [Row("a `true` pod as its own job", "s", *times, "at most 0.4 s above sbatch", met)]


def pool(quick: bool) -> list[Row]:
    """One and 200 `true` pods in a pool, beside as many `srun apptainer exec IMAGE true`."""
    rows = []
    with Cluster() as cluster:
        image = cluster.image()
        cluster.hpk("pool", "start", f"--cpus-per-task={CONCURRENCY}", "--mem=4G")
        for count, rounds in ((1, 2), (8, 1)) if quick else ((1, 15), (200, 2)):
            measured, baseline = _compare(
                cluster,
                lambda count=count: _pods(cluster, count, pooled=True),
                lambda count=count: _srun(cluster, image, count),
                rounds,
                warm_up=count == 1,
                jobs=1,
            )
            name = "a `true` pod in a pool" if count == 1 else f"{count} pods in a pool, {CONCURRENCY} at a time"
            met = measured.median <= 1.5 * baseline.median
            rows.append(Row(name, "s", measured, baseline, "at most 1.5 times srun", met))
    return rows


def run(quick: bool) -> list[Row]:
    """The whole of `srun hpk run` for one `true` pod, with the tools and the image present."""
    with Cluster(start=False) as cluster:
        manifest = cluster.home / "pod.json"
        manifest.write_text(json.dumps(pod_manifest("true", "true")))
        command = "srun", "--cpus-per-task=2", "--mem=4G", "hpk", "run", *cluster.settings, "-f", manifest
        cluster.run(*command)  # pulls the image
        sample = Sample([seconds(lambda: cluster.run(*command)) for _ in range(1 if quick else 3)])
    return [Row("`hpk run` of one `true` pod", "s", sample, target="8 s or less", met=sample.median <= 8)]


def _compare(
    cluster: Cluster,
    measured: Callable[[], float],
    baseline: Callable[[], float],
    rounds: int,
    *,
    warm_up: bool = True,
    jobs: int = 0,
) -> tuple[Sample, Sample]:
    def settled(measurement: Callable[[], float]) -> Callable[[], float]:
        def take() -> float:
            cluster.settle(jobs)
            return measurement()

        return take

    both = {"measured": settled(measured), "baseline": settled(baseline)}
    if warm_up:
        interleave(both, 1)
    samples = interleave(both, rounds)
    return samples["measured"], samples["baseline"]


def _pods(cluster: Cluster, count: int, *, pooled: bool = False) -> float:
    one_cpu = {"requests": {"cpu": "1"}}
    taken, pods = cluster.run_pods(
        [pod_manifest(f"p{next(_numbers)}", "true", resources=one_cpu) for _ in range(count)]
    )
    if pooled and not all("." in pod["metadata"]["annotations"][JOB_ID] for pod in pods):
        raise HpkError("a pod got a job of its own instead of a step in the pool")
    return taken


def _sbatch(cluster: Cluster, image: Path) -> float:
    """Until the command has ended. `sbatch --wait` would add its own polling, so the job leaves a file instead."""
    done = cluster.home / f"done-{next(_numbers)}"
    script = f"apptainer exec {shlex.quote(str(image))} true; echo $? >{shlex.quote(str(done))}"
    start = time.time()
    cluster.run("sbatch", "--output=/dev/null", f"--wrap={script}")
    wait_until(lambda: done.exists() and done.read_text(), "the baseline's job", 0.05)
    if done.read_text() != "0\n":
        raise HpkError(f"`{script}` failed in a job")
    return done.stat().st_mtime - start


def _srun(cluster: Cluster, image: Path, count: int) -> float:
    with ThreadPoolExecutor(CONCURRENCY) as threads:
        commands = [("srun", "apptainer", "exec", image, "true")] * count
        return seconds(lambda: list(threads.map(lambda command: cluster.run(*command), commands)))

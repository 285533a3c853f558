"""How long a cluster and a pod take to start."""

import itertools
import json
import shlex
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.cluster import Cluster, pod_manifest, wait_until
from benchmarks.measure import Row, Sample, interleave, seconds
from hpk.base.errors import HpkError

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
        times = _compare(cluster, lambda: _pod(cluster), lambda: _sbatch(cluster, image), 2 if quick else 31)
    met = times[0].median - times[1].median <= 0.4
    return [Row("a `true` pod as its own job", "s", *times, "at most 0.4 s above sbatch", met)]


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
    cluster: Cluster, measured: Callable[[], float], baseline: Callable[[], float], rounds: int
) -> tuple[Sample, Sample]:
    def settled(measurement: Callable[[], float]) -> Callable[[], float]:
        def take() -> float:
            cluster.settle()
            return measurement()

        return take

    both = {"measured": settled(measured), "baseline": settled(baseline)}
    interleave(both, 1)  # warms the caches
    samples = interleave(both, rounds)
    return samples["measured"], samples["baseline"]


def _pod(cluster: Cluster) -> float:
    return cluster.run_pods([pod_manifest(f"p{next(_numbers)}", "true", resources={"requests": {"cpu": "1"}})])[0]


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

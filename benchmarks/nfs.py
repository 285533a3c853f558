"""The NFS operations that a pod costs its compute node, from its job's start to its end.

It needs a node that has the home on NFS and nothing else to do, such as a guest of the lab. The figure depends on what
lies in the home: `make test-vm` runs this with hpk, its Python and its programs all there.
"""

import collections
import itertools
import os
import re

from benchmarks.cluster import FOLDER, Cluster, pod_manifest
from benchmarks.measure import Row, Sample
from hpk.base.errors import HpkError

TARGET = 250
_numbers = itertools.count()


def operations(quick: bool) -> list[Row]:
    with Cluster(start=False) as cluster:
        # Jobs inherit this. A user's has none of the programs that the other benchmarks' baselines need.
        cluster.environment["PATH"] = f"{cluster.tools.user_bin}:{os.environ['PATH']}"
        cluster.up()
        cluster.image()
        node = _nfs_node(cluster)
        version = _mount(cluster, node)[0]
        rounds = 1 if quick else 3

        def row(name: str, rounds: int, *, target: bool = True, jobs: int = 0) -> Row:
            counts = [_cost_of_a_pod(cluster, node, jobs) for _ in range(rounds)]
            print(f"{name}: {', '.join(f'{kind} {count}' for kind, count in counts[-1].most_common())}", flush=True)
            sample = Sample([count.total() for count in counts])
            verdict = {"target": f"under {TARGET}", "met": sample.median < TARGET} if target else {}
            return Row(f"NFS v{version}: {name}", "operations", sample, **verdict)

        rows = [row("a cluster's first pod on a node", 1, target=False), row("a later pod, as its own job", rounds)]
        cluster.hpk("pool", "start", f"--nodelist={node}", "--cpus-per-task=1", "--mem=1G")
        _cost_of_a_pod(cluster, node, jobs=1)
        return [*rows, row("a later pod, in a pool", rounds, jobs=1)]


def _cost_of_a_pod(cluster: Cluster, node: str, jobs: int) -> collections.Counter[str]:
    """`jobs` is how many stay in the queue afterwards."""
    annotations = None if jobs else {"slurm-job.hpk.io/flags": f"--nodelist={node}"}
    before = _mount(cluster, node)[1]
    cluster.run_pods([pod_manifest(f"p{next(_numbers)}", "echo", "hello", annotations=annotations)])
    cluster.settle(jobs)
    return _mount(cluster, node)[1] - before


def _nfs_node(cluster: Cluster) -> str:
    for node in cluster.run("sinfo", "--noheader", "--Node", "--states=idle", "--format=%N").split():
        if _mount(cluster, node)[0]:
            return node
    raise HpkError(f"no idle node has {FOLDER} on NFS; in the lab, boot one with `lab/vm up n1`")


def _mount(cluster: Cluster, node: str) -> tuple[str, collections.Counter[str]]:
    """The NFS version of the home on a node, if it has one, and the operations of each kind since it was mounted."""
    look = "srun", f"--nodelist={node}", "--chdir=/", "--mem=64M", "--export=NONE", "/usr/bin/cat"
    for device in cluster.run(*look, "/proc/self/mountstats").split("device "):
        found = re.match(r"\S+ mounted on (\S+) with fstype nfs.*?\bvers=([\d.]+)", device, re.DOTALL)
        if found and FOLDER.resolve().is_relative_to(found[1]):
            counts = re.findall(r"^\s+([A-Z_]+): (\d+)", device, re.MULTILINE)
            return found[2], collections.Counter({kind: int(count) for kind, count in counts})
    return "", collections.Counter()

"""Pod to pod across two nodes, against the bare link between them. Needs gcc and iperf3 on the nodes."""

import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cluster import Cluster, pod_manifest, wait_until
from benchmarks.measure import Row, Sample, interleave
from hpk.base.errors import HpkError
from hpk.base.records import Json

FAST, OVERLAY, BARE = "Fast path", "Overlay alone", "bare"
ECHO_PORT, IPERF_PORT = 15200, 15201
# Each end has a CPU of its own, as on real nodes. Ends that share one would have a round trip of half the time.
CLIENT_CPU, SERVER_CPU = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
# A busybox pod borrows the node's programs.
_BORROWED = ("/usr/bin/iperf3", "/usr/lib", "/lib", "/lib64")


@dataclass(frozen=True)
class Way:
    client: tuple[str, ...]  # runs a command at the client's end
    server: str


def run(quick: bool) -> list[Row]:
    rounds, seconds = (1, 0.2) if quick else (7, 0.5)
    with Cluster("network.mode=overlay") as cluster:
        bench = Bench(cluster)
        with bench.servers() as ways:

            def measure(how: Callable[[Way], float], rounds: int = rounds) -> dict[str, Sample]:
                return interleave({name: partial(how, way) for name, way in ways.items()}, rounds)

            speed = measure(bench.gigabits, 3 * rounds)  # it is the noisiest
            trip = measure(lambda way: 1e6 / bench.rate(way, "trips", seconds))
            connections = measure(lambda way: bench.rate(way, "connections", seconds))
            start = interleave({name: partial(bench.start, name, way) for name, way in ways.items()}, min(rounds, 5))
    return _rows(speed, trip, connections, start)


def _rows(*results: dict[str, Sample]) -> list[Row]:
    speed, trip, connections, start = results
    rows = []
    for name, share, factor in ((FAST, 0.9, 1.2), (OVERLAY, 0.2, 8)):
        fast_enough = speed[name].median >= share * speed[BARE].median
        near_enough = trip[name].median <= factor * trip[BARE].median
        rate = ("1,200/s or more", connections[name].median >= 1200) if name == FAST else ("", None)
        added = "100 ms more at most", start[name].median - start[BARE].median <= 100
        rows += [
            Row(f"{name}: iperf3", "Gb/s", speed[name], speed[BARE], f"{share} or more", fast_enough),
            Row(f"{name}: round trip", "µs", trip[name], trip[BARE], f"{factor} or less", near_enough),
            Row(f"{name}: new connections", "/s", connections[name], connections[BARE], *rate),
            Row(
                f"{name}: agent's start to first answer (baseline: `hostNetwork`)",
                "ms",
                start[name],
                start[BARE],
                *added,
            ),
        ]
    return rows


class Bench:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._program = cluster.home / "ends"
        cluster.run("gcc", "-O2", "-o", self._program, Path(__file__).with_suffix(".c"))
        self._server_node, self._client_node = sorted(set(cluster.run("sinfo", "-hN", "-o", "%N").split()))[:2]
        self._serve = f"'{self._program}' serve {SERVER_CPU} {ECHO_PORT} & exec iperf3 -s -p {IPERF_PORT} >/dev/null"
        self._starts = 0

    @contextlib.contextmanager
    def servers(self) -> Iterator[dict[str, Way]]:
        cluster, names = self._cluster, {FAST: "fast", OVERLAY: "overlay"}
        manifests = [
            self._pod(f"{name}-server", way, self._server_node, "sh", "-c", self._serve) for way, name in names.items()
        ]
        manifests += [
            self._pod(f"{name}-client", way, self._client_node, "sleep", "infinity") for way, name in names.items()
        ]
        status = {pod["metadata"]["name"]: pod["status"] for pod in cluster.run_pods(manifests, "Running")[1]}
        ways = {BARE: Way(("srun", "-w", self._client_node), status["fast-server"]["hostIP"])}
        for way, name in names.items():
            ways[way] = Way(("kubectl", "exec", f"{name}-client", "--"), status[f"{name}-server"]["podIP"])
        bare = ["srun", "--quiet", "-w", self._server_node, "sh", "-c", self._serve]
        with subprocess.Popen(bare, stderr=subprocess.DEVNULL) as job:
            try:
                for way in ways.values():
                    wait_until(partial(self._answers, way), "a server")
                yield ways
            finally:
                job.terminate()

    def gigabits(self, way: Way) -> float:
        options = f"-c {way.server} -p {IPERF_PORT} -t 1 --json -A {CLIENT_CPU},{SERVER_CPU}".split()
        result = json.loads(self._cluster.run(*way.client, "iperf3", *options))
        if "error" in result:
            raise HpkError(f"iperf3: {result['error']}")
        return float(result["end"]["sum_received"]["bits_per_second"] / 1e9)

    def rate(self, way: Way, what: str, seconds: float) -> float:
        return float(self._cluster.run(*way.client, *self._ask(way, what, seconds)))

    def start(self, name: str, way: Way) -> float:
        """Milliseconds from an agent's claim of its pod until the pod has had an answer from the other node."""
        self._starts += 1
        manifest = self._pod(f"start-{self._starts}", name, self._client_node, *self._ask(way, "first", 0))
        manifest["spec"]["hostNetwork"] = name == BARE
        _, (pod,) = self._cluster.run_pods([manifest])
        claimed = (self._cluster.home / "cluster/pods" / pod["metadata"]["uid"] / "claim").stat().st_mtime
        return 1000 * (float(self._cluster.kubectl("logs", pod["metadata"]["name"])) - claimed)

    def _answers(self, way: Way) -> bool:
        with contextlib.suppress(HpkError):
            return self.rate(way, "first", 0) > 0
        return False

    def _ask(self, way: Way, what: str, seconds: float) -> list[str]:
        return list(map(str, (self._program, what, CLIENT_CPU, ECHO_PORT, way.server, seconds)))

    def _pod(self, name: str, way: str, node: str, *command: str) -> Json:
        annotations = {"slurm-job.hpk.io/flags": f"--nodelist={node}"}
        if way != BARE:
            annotations["slurm-job.hpk.io/fast-path"] = "on" if way == FAST else "off"
        paths = {
            f"v{number}": path for number, path in enumerate((*filter(os.path.exists, _BORROWED), str(self._program)))
        }
        mounts = [{"name": volume, "mountPath": path} for volume, path in paths.items()]
        pod = pod_manifest(name, *command, annotations=annotations, volumeMounts=mounts)
        pod["spec"]["volumes"] = [{"name": volume, "hostPath": {"path": path}} for volume, path in paths.items()]
        return pod

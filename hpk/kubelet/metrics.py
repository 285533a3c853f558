"""The kubelet's own figures on /metrics."""

import collections
from collections.abc import Iterator, Mapping

from prometheus_client import REGISTRY
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hpk.kubelet.dependencies import KnownPod


class _Pods(Collector):
    def __init__(self, known: Mapping[str, KnownPod]) -> None:
        self._known = known

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pods = list(self._known.values())
        phases = {
            "pods": [known.pod.get("status", {}).get("phase", "Pending") for known in pods],
            "jobs": [job.phase for known in pods if (job := known.job)],
        }
        for kind, names in phases.items():
            family = GaugeMetricFamily(f"hpk_{kind}", f"The Node's {kind}, by phase.", labels=["phase"])
            for phase, count in collections.Counter(names).items():
                family.add_metric([phase], count)
            yield family


def watch(known: Mapping[str, KnownPod]) -> None:
    REGISTRY.register(_Pods(known))

"""What the tests of pools share."""

from tests.harness.cluster import Cluster

GROUPS = "core/", "lifecycle/", "network/", "resources/", "streams/", "volumes/"
# The parity cases that depend on how a pod is started and stopped. The rest is the same code as in a job of its own.
QUICK_STEPS = (
    "core/awkward-",
    "core/exit-",
    "core/hostname",
    "core/job-indexed",
    "lifecycle/active-deadline",
    "lifecycle/oom-killed",
    "network/api-access",
    "resources/resize-cpu",
    "streams/port-forward",
    "volumes/host-path",
)
QUICK_FORKED = (
    "core/delete-",
    "core/env-exact",
    "core/private-rootfs",
    "lifecycle/process-namespace",
    "lifecycle/run-as-user",
    "network/cluster-ip",
    "network/same-port",
    "resources/cgroup-shows-",
    "streams/exec-context",
    "volumes/live-update",
)


def processes_naming(site: Cluster, node: str, *words: str) -> list[str]:
    """The pids of the cluster's processes on a node whose command lines hold all those words."""
    listing = site.run("ps", "-xww", "-o", "pid=,args=", node=node).stdout.splitlines()
    return [line.split()[0] for line in listing if all(word in line for word in words)]


def kill_on_nodes(site: Cluster, *words: str) -> None:
    found = {node: processes_naming(site, node, str(site.home), *words) for node in ("n1", "n2")}
    assert any(found.values()), f"no process names {words}"
    for node, pids in found.items():
        site.run("bash", "-c", f"kill -KILL {' '.join(pids)}", node=node, check=False)

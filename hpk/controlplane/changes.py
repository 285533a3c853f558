"""Which changes of settings a cluster refuses, because they would end its pods or lose their data."""

from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.config.settings import Settings

# With another value of one of these, the API server finds none of its objects, and every pod seems deleted.
STORAGE_FLAGS = ("--etcd-prefix", "--etcd-servers", "--etcd-servers-overrides")


def check_change(
    previous: ClusterInfo,
    settings: Settings,
    backend: str,
    *,
    jobs_may_run: bool,
    has_jobs: Callable[[], bool],
    node_is_empty: bool = False,
) -> None:
    """`jobs_may_run` unless the cluster was drained. `has_jobs` reads many files, so it is called only at need."""
    before = previous.settings
    if previous.backend != backend and jobs_may_run:
        way = "with --local" if previous.backend == "local" else "as Slurm jobs"
        raise HpkError(f"pods that were started {way} may still be running; end them first with `hpk down`")
    if before.network.service_cidr != settings.network.service_cidr and not previous.joined:
        raise HpkError(
            f"this cluster's Services have addresses from {before.network.service_cidr}; "
            "set network.service_cidr back to that, or start afresh with `hpk delete`"
        )
    if before.node.name != settings.node.name and not node_is_empty:
        raise HpkError(
            f"this cluster's pods are bound to the Node {before.node.name}, and would be lost with their logs; "
            "set node.name back to that. It can change while the cluster runs on a login node and has no pods, "
            "or after `hpk delete`"
        )
    if _storage(before) != _storage(settings) and not previous.joined:
        raise HpkError(
            f"with another {' or '.join(STORAGE_FLAGS)} the API server would find none of this cluster's objects; "
            "set cluster.apiserver_flags back, or start afresh with `hpk delete`"
        )
    if before.network.pod_cidr != settings.network.pod_cidr and has_jobs():
        raise HpkError(
            f"running pods have addresses from {before.network.pod_cidr}; "
            "set network.pod_cidr back to that, or end them first with `hpk down`"
        )
    if before.slurm.cluster != settings.slurm.cluster and has_jobs():
        raise HpkError(
            f"this cluster has jobs on {before.slurm.cluster or 'the default Slurm cluster'}, and would lose them; "
            "set slurm.cluster or SLURM_CLUSTERS as before, or end them first with `hpk down`"
        )


def _storage(settings: Settings) -> dict[str, str]:
    """As the API server reads them: the last of each wins, and a value may be the next word."""
    words = settings.cluster.apiserver_flags
    found = {}
    for word, following in zip(words, (*words[1:], ""), strict=False):
        name, equals, value = word.partition("=")
        if (name := name.replace("_", "-")) in STORAGE_FLAGS:
            found[name] = value if equals else following
    return found

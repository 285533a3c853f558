"""Where things are in a cluster's state folder. The comment on each file names its one writer."""

import functools
from pathlib import Path

from hpk.base.frozen import frozen

FORMAT = 1


@frozen
class Contact:
    """How compute nodes reach the control plane. It changes when the control plane moves, so read it to redial."""

    addresses: tuple[str, ...]  # to try in order
    link_port: int
    api_port: int
    dns_port: int
    home_port: int = 0  # in a joined cluster, the way to its Services


def key_of(uid: str, term: int) -> str:
    """The name of the folder of one of a pod's terms, which is also its key in the back end."""
    return f"{uid}.{term}" if term else uid


def pod_of(key: str) -> str:
    """The UID of the pod that has this key. A pool's key stays as it is."""
    uid, _, term = key.partition(".")
    return uid if term.isdecimal() else key


def term_of(key: str) -> int:
    return int(key.removeprefix(pod_of(key)).lstrip(".") or 0)


class _Inside:
    """A path in a pod's folder, made when it is read. To keep them all would cost 5 KB for each waiting pod."""

    def __init__(self, name: str, *, of_first_term: bool = False) -> None:
        self._name, self._of_first_term = name, of_first_term

    def __get__(self, folder: "PodFolder", kind: type) -> Path:
        return (folder.first if self._of_first_term else folder.root) / self._name


class PodFolder:
    """The files of one term of a pod, which is its time in one job. The first term's outlasts the others."""

    history = _Inside("history.json", of_first_term=True)  # kubelet; the current term, and what earlier ones leave it
    plan = _Inside("plan.json")  # kubelet
    job = _Inside("job.json")  # back end
    script = _Inside("job.sh")  # back end
    lock = _Inside("claim")  # the first agent to start, which alone runs the pod; holds its job's id
    hosts = _Inside("hosts")  # back end; the node of each rank of a pod that is a step
    report = _Inside("report.json")  # agent
    output = _Inside("job.out")  # the batch script and the agent
    exit = _Inside("exit")  # the batch script, last of all; holds the parent's exit status
    logs = _Inside("logs", of_first_term=True)  # agent
    shared = _Inside("shared")  # agent; what several nodes must see
    shared_volumes = _Inside("shared/volumes")
    ranks = _Inside("shared/ranks")  # what each start of the ranks reads

    def __init__(self, root: Path) -> None:
        self.root = root
        self.uid = root.name  # the key, which is the pod's UID only in its first term
        self.first = root.with_name(pod_of(root.name)) if "." in root.name else root

    @property
    def cluster(self) -> "ClusterFolder":
        return _cluster_at(self.root.parent.parent)


class PoolFolder(PodFolder):
    """A pool's job is kept as a pod's is. The folder's name is the pool's key: pool.NAME.RANDOM."""

    def __init__(self, cluster: "ClusterFolder", key: str) -> None:
        super().__init__(cluster.pools / key)
        self._cluster = cluster
        self.name = key.split(".")[1]
        self.spec = self.root / "wish.json"  # whoever asks for the pool
        self.stop = self.root / "stop"  # hpk pool
        self.state = self.root / "state.json"  # back end
        self.runners = self.root / "runners.sh"  # back end; keeps a runner on each node
        self.nodes = self.root / "nodes"  # back end; exists if the pool has runners, and holds their folders
        self.used = self.root / "used"  # back end; changes while steps start

    @property
    def cluster(self) -> "ClusterFolder":
        return self._cluster


class RunnerFolder:
    """The files of the runner on one node of a pool. The first two are used while its link is down."""

    def __init__(self, cluster: "ClusterFolder", pool: str, node: str) -> None:
        self.cluster, self.pool, self.node = cluster, PoolFolder(cluster, pool), node
        self.root = self.pool.nodes / node
        self.orders = self.root / "orders.json"  # back end
        self.report = self.root / "report.json"  # runner
        self.output = self.root / "job.out"  # the runner and its forker
        self.refusal = self.root / "refusal"  # runners.sh; why the runner could not be started


class LeaseFolder:
    """One control plane's hold on the state folder. The highest number is the one in force."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.owner = root / "owner.json"  # that control plane
        self.heartbeat = root / "heartbeat"  # that control plane
        self.stop_request = root / "orders"  # hpk up and hpk down, from any host
        self.supervisor_config = root / "duties.json"  # whoever starts the supervisor


class ClusterFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        # The control plane writes these.
        self.format = root / "format"  # holds FORMAT
        self.id = root / "id"
        self.origin = root / "origin.json"  # where this folder was last used, which tells a copy from the original
        self.info = root / "cluster.json"  # a hpk.config.cluster.ClusterInfo
        self.contact = root / "contact.json"  # a Contact
        self.reachable = root / "reachable"  # the address at which `hpk doctor` reached this host from a node
        self.kubeconfig = root / "kubeconfig"  # the user's
        self.service_kubeconfig = root / "service.kubeconfig"  # the kubelet's and the controllers'
        self.pki = root / "pki"
        self.etcd = root / "etcd"
        self.backups = root / "backups"  # snapshots of etcd
        self.conf = root / "conf"  # the components' configuration files
        self.logs = root / "logs"
        self.leases = root / "owners"
        self.control_job = root / "control-job.json"  # the chain of jobs of `hpk up --as-job`
        # The provisioner writes these.
        self.volumes = root / "volumes"  # unless volumes.folder names another place
        self.provisioned = root / "provisioned"  # for each volume, a link to its folder
        # The kubelet writes these.
        self.pods = root / "pods"
        self.bundles = root / "bundles"  # the agent's code as one file, for each of the last few versions
        self.addresses = root / "addresses.json"  # the pods' addresses, for a start at which a plan cannot be read
        self.trash = root / "trash"  # pods' folders on their way out
        self.removed = root / "removed"  # the UIDs of pods that have run and whose folders are gone
        self.network = root / "network"  # one file for each key of hpk.podnet.protocol
        self.network_finding = self.network / "finding.json"  # whether the compute nodes allow the overlay
        self.slurm = root / "slurm"
        self.pools = self.slurm / "pools"
        self.usage = self.slurm / "usage.json"  # the core-hours and GPU-hours used
        self.journal = self.slurm / "journal.jsonl"  # what each pod has cost, for `hpk usage`
        # Any process may leave a notice here for `hpk status`, in a file named for its topic.
        self.notices = root / "notices"
        # Commands write these.
        self.exposed = self.network / "exposed.json"  # hpk expose
        self.laptop_kubeconfig = root / "laptop.kubeconfig"  # hpk expose --api
        self.handover = root / "handover.json"  # hpk up, for the jobs of --as-job; a hpk.config.cluster.Handover
        self.backup_wanted = root / "backup-wanted"  # hpk backup, on another host; the controllers remove it
        self.spared = root / "spared"  # hpk restore; an empty file for each pod folder that a backup may not know
        self.invitation = root / "invitation.json"  # hpk join
        self.token = root / "token"  # hpk join, and then the gateway

    def pod(self, uid: str) -> PodFolder:
        return PodFolder(self.pods / uid)

    def lease(self, number: int) -> LeaseFolder:
        return LeaseFolder(self.leases / str(number))

    def log(self, component: str) -> Path:
        return self.logs / f"{component}.log"

    def certificate(self, name: str) -> Path:
        return self.pki / f"{name}.crt"

    def key(self, name: str) -> Path:
        return self.pki / f"{name}.key"


_cluster_at = functools.lru_cache(maxsize=1)(ClusterFolder)  # Making its many paths is a real part of a pod's start.

"""Where things are in a cluster's state folder. The comment on each file names its one writer."""

from pathlib import Path

from hpk.frozen import frozen

FORMAT = 1


@frozen
class Contact:
    """How compute nodes reach the control plane. It changes when the control plane moves, so read it to redial."""

    addresses: tuple[str, ...]  # to try in order
    link_port: int
    api_port: int
    dns_port: int
    home_port: int = 0  # in a joined cluster, the way to its Services


class PodFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.uid = root.name
        self.plan = root / "plan.json"  # kubelet
        self.job = root / "job.json"  # back end
        self.script = root / "job.sh"  # back end
        self.claim = root / "claim"  # the first agent to start; holds its job's id
        self.report = root / "report.json"  # agent
        self.output = root / "job.out"  # the batch script and the agent
        self.exit = root / "exit"  # the batch script, last of all; holds the parent's exit status
        self.logs = root / "logs"  # agent
        self.shared = root / "shared"  # emptyDirs that several nodes must see

    @property
    def cluster(self) -> "ClusterFolder":
        return ClusterFolder(self.root.parent.parent)


class ClusterFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.format = root / "format"  # control plane; holds FORMAT
        self.info = root / "cluster.json"  # control plane; a hpk.config.cluster.ClusterInfo
        self.contact = root / "contact.json"  # control plane; a Contact
        self.kubeconfig = root / "kubeconfig"  # the user's
        self.service_kubeconfig = root / "service.kubeconfig"  # the kubelet's and the controllers'
        self.pki = root / "pki"  # control plane
        self.etcd = root / "etcd"
        self.logs = root / "logs"
        self.pods = root / "pods"
        self.trash = root / "trash"  # kubelet; pods' folders on their way out
        self.network = root / "network"  # kubelet
        self.slurm = root / "slurm"  # back end: pools, usage

    def pod(self, uid: str) -> PodFolder:
        return PodFolder(self.pods / uid)

    def certificate(self, name: str) -> Path:
        return self.pki / f"{name}.crt"

    def key(self, name: str) -> Path:
        return self.pki / f"{name}.key"

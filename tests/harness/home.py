"""A home cluster for the chart: a second control plane, with kube-scheduler, that reaches nothing but the site's sshd.

It is bob's `hpk up --local` on the lab's second login node, so its own Node runs the chart's pods.
"""

import contextlib
import json
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hpk.base.records import Json
from hpk.tools.paths import Tools
from tests.harness.cluster import Cluster
from tests.harness.factory import Factory
from tests.harness.lab import CHECKOUT, PROGRAMS, ROOT, TOOLS, Lab
from tests.harness.waiting import eventually
from tests.images.build import image
from tests.images.root import Root

HOME_NODE = "login2"
SCHEDULER = "kube-scheduler"  # hpk's own scheduler leaves pods alone that name another
TOLERATED = ("virtual-kubelet.io/provider", "node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
SETTINGS = {
    "network.mode": "overlay",
    "cluster.apiserver_flags": [
        "--feature-gates=MutatingAdmissionPolicy=true",
        "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
        "--kubelet-certificate-authority=",  # as in most clusters, whose kubelets sign their own certificates
    ],
}
SSHD_CONFIG = """
HostKey /run/host_key
PidFile /run/sshd.pid
UsePAM yes
PasswordAuthentication no
KbdInteractiveAuthentication no
AllowStreamLocalForwarding no
AllowTcpForwarding no
Port 22
ListenAddress 0.0.0.0
Match User bob
    AllowTcpForwarding local
"""
_USED = ("join", "kube")


def offloaded(node: str) -> Json:
    """The fields of a pod's spec that send it to a site."""
    tolerations = [{"key": key, "operator": "Exists"} for key in TOLERATED]
    return {"schedulerName": SCHEDULER, "nodeSelector": {"kubernetes.io/hostname": node}, "tolerations": tolerations}


@image("hpk:test", *sorted(path for name in _USED for path in (ROOT / "hpk" / name).glob("*.py")), User="65532:65532")
def tunnel_image(root: Root) -> None:
    """What container/Containerfile makes, for machines that have no builder."""
    root.debian("openssh-client", "python3", without=("libpam", "passwd", "adduser", "libdb", "libsqlite"))
    root.user("hpk", 65532, "/tmp")
    packages = root / f"usr/local/lib/python3.{sys.version_info.minor}/dist-packages"
    pins = ["--constraint", ROOT / "requirements-dev.txt", "aiohttp", "pydantic", "pyyaml"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-compile", "-t", packages, *pins], check=True)
    shutil.copytree(ROOT / "hpk", packages / "hpk", ignore=shutil.ignore_patterns("__pycache__", "templates"))
    root.inside("chmod", "-R", "a+rX", "/usr/local/lib")
    root.inside("python3", "-c", "import hpk.join.home")


class Home:
    def __init__(self, make: Factory) -> None:
        self.lab = lab = make.lab(logins=2)
        self._host_key = _start_sshd(lab)
        self.cluster = make.cluster(lab=lab, user="bob", start=False)
        self.cluster.node = HOME_NODE
        for archive in (tunnel_image.archive(), lab.images / "library_busybox_1.36.tar"):
            self.cluster.hpk("image", "import", archive)
        _isolate(lab)
        self.cluster.up(SETTINGS, "--local")
        self._complete_control_plane(make)
        # As a careless editor would leave it.
        key = self.cluster.put("key", lab.outside("/home/alice/key").read_text().strip().replace("\n", "\r\n"))
        self.cluster.kubectl("create", "secret", "generic", "key", f"--from-file=ssh-privatekey={key}")

    def helm(self, *arguments: str | Path, **options: Any) -> subprocess.CompletedProcess[str]:
        return self.cluster.run("helm", *arguments, timeout=400, **options)

    def install(self, release: str, **values: Any) -> None:
        basics = {
            "host": self.lab.address("login"),
            "user": "alice",
            "sshKeySecret": "key",
            "hostKey": self._host_key,
            "image": {"tag": "test"},
            "settings": {"images": {"mirrors": {"docker.io": "http://login:5000"}}},
        }
        file = self.cluster.put(f"{release}.json", json.dumps(basics | values))
        self.helm("install", release, CHECKOUT / "charts/hpk", "--values", file)

    def jump_host(self) -> Json:
        return {"host": self.lab.address("login"), "user": "bob", "hostKey": self._host_key}

    def site(self, node: str) -> Cluster:
        """The site's side of a release, for `hpk status` and diagnostics."""
        return Cluster(self.lab, "alice", Path("/home/alice/.hpk/joined", node))

    def ports(self, node: str) -> Any:
        return json.loads(self.lab.outside(self.site(node).state / "cluster.json").read_text())["ports"]

    def cut(self) -> None:
        """Kills the processes of the lab's sshd that serve sessions."""
        self.lab.sh("kill -KILL $(pgrep --parent $(pgrep -d, --parent $(cat /run/sshd.pid)))", user="root")

    @contextlib.contextmanager
    def unplugged(self) -> Iterator[None]:
        """Packets to the site vanish, so neither end is told."""
        self.lab.sh("ip rule add priority 5 blackhole", user="root", node=HOME_NODE)
        yield
        self.lab.sh("ip rule delete priority 5", user="root", node=HOME_NODE)

    def wait_joined(self, node: str) -> Any:
        """Until the Node is ready at the address of the release's present pod."""

        def joined() -> Any:
            pod = self.cluster.pods(f"app.kubernetes.io/instance={node},app.kubernetes.io/component=tunnel")[0]
            found = self.cluster.api(f"/api/v1/nodes/{node}")
            assert found
            assert pod["status"]["containerStatuses"][0]["ready"]
            assert found["status"]["addresses"] == [{"type": "InternalIP", "address": pod["status"]["podIP"]}]
            assert ("Ready", "True") in [(each["type"], each["status"]) for each in found["status"]["conditions"]]
            return found

        try:
            return eventually(joined, 240, f"the Node {node}")
        except AssertionError as error:
            log = self.cluster.kubectl("logs", f"deployment/hpk-{node}", check=False).stdout
            raise AssertionError(f"{error}\n{log}\n{self.site(node).diagnostics()}") from None

    def offload_namespaces(self, prefix: str, node: str) -> None:
        """Has admission send the pods of those namespaces to the site, for manifests that know nothing of it."""
        patch = ", ".join(
            f'JSONPatch{{op: "add", path: "/spec/{field}", value: {json.dumps(value)}}}'
            for field, value in offloaded(node).items()
        )
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
        policy = {
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "prefix", "expression": f'request.namespace.startsWith("{prefix}")'}],
            "reinvocationPolicy": "Never",
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": {"expression": f"[{patch}]"}}],
        }
        head = {"apiVersion": "admissionregistration.k8s.io/v1beta1", "metadata": {"name": "offload"}}
        self.cluster.apply(
            head | {"kind": "MutatingAdmissionPolicy", "spec": policy},
            head | {"kind": "MutatingAdmissionPolicyBinding", "spec": {"policyName": "offload"}},
        )
        self.cluster.kubectl("create", "namespace", f"{prefix}probe")
        trial = ["run", "probe", f"--namespace={prefix}probe", "--image=none", "--dry-run=server", "-o", "yaml"]
        eventually(lambda: SCHEDULER in self.cluster.kubectl(*trial).stdout, what="the policy to take effect")

    def _complete_control_plane(self, make: Factory) -> None:
        """Adds what hpk's own clusters do without: kube-scheduler, and the controllers that act on a silent Node."""
        config = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(self.cluster.env["KUBECONFIG"])},
            "leaderElection": {"leaderElect": False},
            "profiles": [{"schedulerName": SCHEDULER}],
        }
        file = self.cluster.put("scheduler.json", json.dumps(config))
        manager = Tools(TOOLS).program("kube-controller-manager"), f"--kubeconfig={self.cluster.env['KUBECONFIG']}"
        for command in (
            (PROGRAMS / "bin/kube-scheduler", f"--config={file}"),
            (*manager, "--controllers=node-lifecycle-controller,taint-eviction-controller", "--leader-elect=false"),
        ):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            make.enter_context(self.cluster.spawn(*command, "--secure-port=0", **quiet))


def _start_sshd(lab: Lab) -> str:
    """Returns its public key. alice's shell prints a greeting, and her hpk is where the launcher puts it."""
    lab.run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    for user in ("alice", "bob"):
        lab.put(".ssh/authorized_keys", lab.out("cat", "key.pub"), user=user)
    lab.put(".bashrc", "echo Welcome to the centre\n")
    lab.put(".hpk/bin/hpk", '#!/bin/sh\nHPK_TOOLS=/opt/hpk/tools exec /opt/hpk/env/bin/hpk "$@"\n', mode=0o755)
    script = "mkdir /run/sshd; cat >/run/sshd_config; ssh-keygen -q -t ed25519 -N '' -f /run/host_key"
    lab.sh(f"{script}; /usr/sbin/sshd -f /run/sshd_config -E {lab.dir}/log/sshd.log", user="root", stdin=SSHD_CONFIG)
    return lab.out("cat", "/run/host_key.pub", user="root")


def _isolate(lab: Lab) -> None:
    script = f"""
        ip rule add priority 10 to {lab.address("login")} ipproto tcp dport 22 lookup main
        ip rule add priority 20 prohibit
    """
    lab.sh(script, user="root", node=HOME_NODE)

"""The command line and the configuration files of each component."""

import json
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from hpk.base.python import module_command, python_command
from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.controlplane.supervisor import Component
from hpk.core.upkeep import SNAPSHOT_COUNT
from hpk.etcd.guard import ETCD_CLIENTS, ETCD_PEERS, PYTHONS_LIBRARIES
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools

DRAIN_SECONDS = 600
# A silent kubelet says nothing about its pods, so the Node is never tainted for it. The others have nothing to do here.
IDLE_CONTROLLERS = (
    "node-lifecycle-controller",
    "node-ipam-controller",
    "persistentvolume-attach-detach-controller",
    "ttl-controller",
)


def control_plane(folder: ClusterFolder, info: ClusterInfo) -> tuple[Component, ...]:
    """Components start once the API server's port listens. Their first requests wait in its queue until it answers."""
    api = str(info.ports.apiserver)
    return (
        _etcd(folder, info),
        _apiserver(folder, info),
        _controller_manager(folder, info),
        coredns(folder, info),
        Component("controllers", module_command("hpk.controllers", folder.root), inherit=True, after=api, grace=0),
        kubelet(folder, after=api),
    )


def kubelet(folder: ClusterFolder, after: str = "") -> Component:
    return Component("kubelet", module_command("hpk.kubelet", folder.root), inherit=True, after=after)


def drain(folder: ClusterFolder) -> Component:
    return Component(
        "kubelet", module_command("hpk.kubelet", folder.root, "--drain"), inherit=True, grace=DRAIN_SECONDS
    )


def _etcd(folder: ClusterFolder, info: ClusterInfo) -> Component:
    # It serves once it has elected itself, after 5 to 10 ticks, but each tick costs idle CPU.
    tick = 20 if info.backend == "allocation" else 200
    flags = {
        "name": "hpk",
        "data-dir": info.sockets / "etcd" if info.backend == "allocation" else folder.etcd,
        "listen-client-urls": f"unix://{ETCD_CLIENTS}",
        "advertise-client-urls": f"unix://{ETCD_CLIENTS}",
        "listen-peer-urls": f"unix://{ETCD_PEERS}",
        "initial-advertise-peer-urls": f"unix://{ETCD_PEERS}",
        "initial-cluster": f"hpk=unix://{ETCD_PEERS}",
        "heartbeat-interval": tick,
        "election-timeout": 5 * tick,
        "backend-batch-interval": "1s",  # saves idle CPU; a change is in the log before it is acknowledged
        "snapshot-count": SNAPSHOT_COUNT,
        "max-snapshots": 2,
        "max-wals": 1,
        "enable-grpc-gateway": "true",  # for hpk.etcd.client
        "logger": "zap",
        "log-level": "error",
    }
    etcd = _go("etcd", info, "etcd", flags)
    consent = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else {}
    freeing = {"GODEBUG": "madvdontneed=1"}  # or what it has freed still counts as the user's
    libraries = {name: os.environ[name] for name in (PYTHONS_LIBRARIES,) if name in os.environ}
    return replace(
        etcd,
        argv=(*python_command("hpk.etcd.guard"), str(folder.root), *etcd.argv),
        env=etcd.env | consent | freeing | libraries,
        sockets=(ETCD_CLIENTS, ETCD_PEERS),
        grace=2,  # to write its last changes to the database, from which `hpk down` makes a backup
        stays=True,
    )


def _apiserver(folder: ClusterFolder, info: ClusterInfo) -> Component:
    flags = {
        "etcd-servers": f"unix://{info.sockets / ETCD_CLIENTS}",
        "bind-address": "0.0.0.0",
        "secure-port": info.ports.apiserver,
        "advertise-address": info.address,
        # The default one would go on listing the last host for a while; an endpoint cannot be a loopback address.
        "endpoint-reconciler-type": "none" if info.address.startswith("127.") else "master-count",
        "tls-cert-file": folder.certificate("apiserver"),
        "tls-private-key-file": folder.key("apiserver"),
        "client-ca-file": folder.certificate("ca"),
        "anonymous-auth": "false",
        "authorization-mode": "RBAC",
        "service-cluster-ip-range": info.settings.network.service_cidr,
        "service-account-issuer": "https://kubernetes.default.svc.cluster.local",
        "service-account-key-file": folder.key("service-account"),
        "service-account-signing-key-file": folder.key("service-account"),
        "kubelet-certificate-authority": folder.certificate("ca"),
        "kubelet-client-certificate": folder.certificate("apiserver-client"),
        "kubelet-client-key": folder.key("apiserver-client"),
        "kubelet-preferred-address-types": "InternalIP,Hostname",
        "requestheader-client-ca-file": folder.certificate("front-proxy-ca"),
        "requestheader-allowed-names": "front-proxy-client",
        "requestheader-username-headers": "X-Remote-User",
        "requestheader-group-headers": "X-Remote-Group",
        "requestheader-extra-headers-prefix": "X-Remote-Extra-",
        "proxy-client-cert-file": folder.certificate("front-proxy-client"),
        "proxy-client-key-file": folder.key("front-proxy-client"),
        "egress-selector-config-file": _write(folder, "egress.json", _egress(info)),
        "admission-control-config-file": _write(folder, "admission.json", _admission(folder, info)),
        "disable-admission-plugins": "TaintNodesByCondition",
        "allow-privileged": "true",  # so that charts install; the kubelet says what it cannot grant
        # etcd 3.4.16 lacks the progress reports that WatchList needs. The second gate would poll etcd for nothing.
        "feature-gates": "WatchList=false,SizeBasedListCostEstimate=false,ImageVolume=true",
        "watch-cache": "false",  # with a handful of watchers it only costs: a copy of each pod, and twice the idle CPU
        "etcd-count-metric-poll-period": "0",
        "enable-priority-and-fairness": "false",
        "max-requests-inflight": 2000,
        "max-mutating-requests-inflight": 2000,
        "profiling": "false",
    }
    extra = info.settings.cluster.apiserver_flags
    return replace(_go("apiserver", info, "kube-apiserver", flags, extra, str(info.sockets / ETCD_CLIENTS)), stays=True)


def _egress(info: ClusterInfo) -> Json:
    """The API server reaches pods, and the kubelet, through the kubelet."""
    connection = {"proxyProtocol": "HTTPConnect", "transport": {"uds": {"udsName": str(info.sockets / "egress")}}}
    return {
        "apiVersion": "apiserver.k8s.io/v1beta1",
        "kind": "EgressSelectorConfiguration",
        "egressSelections": [{"name": "cluster", "connection": connection}],
    }


def _admission(folder: ClusterFolder, info: ClusterInfo) -> Json:
    """The API server shows its certificate to hpk's webhook, which answers nobody else."""
    user = {
        "client-certificate": str(folder.certificate("apiserver-client")),
        "client-key": str(folder.key("apiserver-client")),
    }
    users = {"apiVersion": "v1", "kind": "Config", "users": [{"name": f"127.0.0.1:{info.ports.webhook}", "user": user}]}
    version = {"apiVersion": "apiserver.config.k8s.io/v1"}
    webhooks = {**version, "kind": "WebhookAdmissionConfiguration"}
    webhooks["kubeConfigFile"] = str(_write(folder, "webhook.kubeconfig", users))
    plugin = {"name": "MutatingAdmissionWebhook", "configuration": webhooks}
    return {**version, "kind": "AdmissionConfiguration", "plugins": [plugin]}


def _controller_manager(folder: ClusterFolder, info: ClusterInfo) -> Component:
    flags = {
        "kubeconfig": folder.service_kubeconfig,
        "secure-port": 0,
        "leader-elect": "false",
        "controllers": ",".join(["*", *(f"-{name}" for name in IDLE_CONTROLLERS)]),
        "root-ca-file": folder.certificate("ca"),
        "service-account-private-key-file": folder.key("service-account"),
        "cluster-signing-cert-file": folder.certificate("ca"),
        "cluster-signing-key-file": folder.key("ca"),
        "feature-gates": "WatchListClient=false",
        "kube-api-qps": 500,
        "kube-api-burst": 1000,
        "pvclaimbinder-sync-period": "5s",  # a claim that loses a race for its volume waits this long
        "flex-volume-plugin-dir": info.sockets / "flex",
        "profiling": "false",
    }
    extra = info.settings.cluster.controller_manager_flags
    return _go("controller-manager", info, "kube-controller-manager", flags, extra, after=str(info.ports.apiserver))


def coredns(folder: ClusterFolder, info: ClusterInfo) -> Component:
    """It serves only TLS with a client certificate; each pod's agent relays to it."""
    files = (folder.certificate("link-server"), folder.key("link-server"), folder.certificate("link-ca"))
    # Queries arrive over TCP, and would leave so, but some sites' resolvers answer on UDP only.
    forward = "forward . /etc/resolv.conf {\n        prefer_udp\n    }"
    corefile = f"""\
tls://.:{info.ports.dns} {{
    tls {" ".join(map(_quoted, files))} {{
        client_auth require_and_verify
    }}
    errors
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {_quoted(folder.service_kubeconfig)} hpk
        pods insecure
        ttl 5
        fallthrough in-addr.arpa ip6.arpa
    }}
    hosts {{
        reload 1m
        fallthrough
    }}
    {forward if _has_resolvers() else ""}
    loadbalance
}}
"""
    flags = {"conf": _write(folder, "Corefile", corefile)}
    return _go("coredns", info, "coredns", flags, after=str(info.ports.apiserver))


def _quoted(path: Path) -> str:
    return '"{}"'.format(str(path).replace('"', r"\""))


def _has_resolvers() -> bool:
    try:
        return any(line.split()[:1] == [b"nameserver"] for line in Path("/etc/resolv.conf").read_bytes().splitlines())
    except OSError:
        return False


def _go(
    name: str,
    info: ClusterInfo,
    program: str,
    flags: Mapping[str, object],
    extra: tuple[str, ...] = (),
    after: str = "",
) -> Component:
    """A Go program gets none of the user's variables: ETCD_* would change it, and a proxy would take its traffic."""
    argv = (str(Tools(info.tools).program(program)), *(f"--{key}={value}" for key, value in flags.items()), *extra)
    # Login nodes have many cores and limit threads, and each core would cost Go a thread and memory.
    # Each thread's own arena would also take 64 MiB of `ulimit -v`.
    env = {"GOGC": "50", "GOMAXPROCS": str(min(len(os.sched_getaffinity(0)), 4)), "MALLOC_ARENA_MAX": "1"}
    return Component(name, argv, env, after=after, grace=0)  # all that was acknowledged is in etcd's log already


def _write(folder: ClusterFolder, name: str, content: Json | str) -> Path:
    path = folder.conf / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return path

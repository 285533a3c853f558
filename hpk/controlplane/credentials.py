"""A cluster's certificates, keys and kubeconfigs. `python -m hpk.controlplane.credentials CLUSTER_DIR` renews them."""

import base64
import contextlib
import ipaddress
import os
import sys
from pathlib import Path

import yaml

from hpk.base.records import Json
from hpk.config.cluster import ClusterInfo
from hpk.controlplane import pki
from hpk.controlplane.folder import read_info
from hpk.controlplane.pki import Certificate
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

MASTERS = "system:masters"
API_NAMES = ("kubernetes", "kubernetes.default", "kubernetes.default.svc", "kubernetes.default.svc.cluster.local")


def issue(folder: ClusterFolder, info: ClusterInfo, addresses: tuple[str, ...] = ()) -> float:
    """Bring all credentials up to date, and return the time at which to do so again."""
    lifetime = info.settings.cluster.certificate_lifetime
    due = min(
        pki.ensure(folder, wanted, lifetime if wanted.issuer else pki.AUTHORITY_LIFETIME, margin=lifetime / 6)
        for wanted in _certificates(info, addresses)
    )
    if not folder.key("network").exists() or folder.key("network").stat().st_size != 32:
        write_atomically(folder.key("network"), os.urandom(32), durable=True)
    if not info.joined:
        pki.ensure_key(folder, "service-account")
        _write_kubeconfig(folder, folder.kubeconfig, "admin", f"https://{info.address}:{info.ports.apiserver}")
        _write_kubeconfig(folder, folder.service_kubeconfig, "service", f"https://127.0.0.1:{info.ports.apiserver}")
    return due


def _certificates(info: ClusterInfo, addresses: tuple[str, ...]) -> list[Certificate]:
    """Authorities come before what they sign."""
    here = (info.host, info.address, *addresses, "127.0.0.1", "localhost")
    node = (info.settings.node.name, *here)
    link = [
        Certificate("link-ca", f"hpk-link-{info.id}"),
        Certificate("link-server", "hpk-link", "link-ca", hosts=("hpk-link",)),
        Certificate("link-agent", "hpk-agent", "link-ca"),
    ]
    if info.joined:  # `ca` is the home cluster's then, and its key is not ours
        return [*link, Certificate("kubelet", "hpk-kubelet", "link-ca", hosts=node)]
    service_address = str(ipaddress.ip_network(info.settings.network.service_cidr)[1])
    return [
        *link,
        Certificate("ca", f"hpk-{info.id}"),
        # RSA, because the TLS client in busybox knows nothing else.
        Certificate("apiserver", "kube-apiserver", "ca", hosts=(*API_NAMES, service_address, *here), rsa=True),
        Certificate("apiserver-client", "kube-apiserver", "ca", MASTERS),
        Certificate("admin", "hpk-admin", "ca", MASTERS),
        Certificate("service", "hpk-service", "ca", MASTERS),
        Certificate("kubelet", "hpk-kubelet", "ca", hosts=(*node, "hpk-metrics.kube-system.svc")),
        Certificate("webhook", "hpk-webhook", "ca", hosts=("127.0.0.1",)),
        Certificate("front-proxy-ca", f"hpk-front-proxy-{info.id}"),
        Certificate("front-proxy-client", "front-proxy-client", "front-proxy-ca"),
    ]


def _write_kubeconfig(folder: ClusterFolder, path: Path, user: str, server: str) -> None:
    """What the user has changed, such as the context's namespace, is kept."""

    def encoded(file: Path) -> str:
        return base64.b64encode(file.read_bytes()).decode()

    ours: Json = {
        "cluster": {"server": server, "certificate-authority-data": encoded(folder.certificate("ca"))},
        "user": {
            "client-certificate-data": encoded(folder.certificate(user)),
            "client-key-data": encoded(folder.key(user)),
        },
        "context": {"cluster": "hpk", "user": "hpk"},
    }
    config: Json = {"apiVersion": "v1", "kind": "Config", "current-context": "hpk"}
    config |= {f"{kind}s": [{"name": "hpk", kind: entry}] for kind, entry in ours.items()}
    with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
        stored = yaml.safe_load(path.read_bytes())
        for kind, entry in ours.items():
            {item["name"]: item for item in stored[f"{kind}s"]}["hpk"][kind] |= entry
        config = stored
    write_atomically(path, yaml.safe_dump(config).encode())


def main() -> None:
    folder = ClusterFolder(Path(sys.argv[1]))
    if info := read_info(folder):
        print(issue(folder, info))


if __name__ == "__main__":
    main()

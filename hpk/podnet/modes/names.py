"""A pod's /etc/hosts and /etc/resolv.conf."""

import re
from collections.abc import Mapping
from pathlib import Path

from hpk.model.network import DOMAIN, NODE_DNS
from hpk.model.plan import Plan
from hpk.state.files import rewrite

_STANDARD = """\
# Kubernetes-managed hosts file.
127.0.0.1\tlocalhost
::1\tlocalhost ip6-localhost ip6-loopback
fe00::0\tip6-localnet
fe00::0\tip6-mcastprefix
fe00::1\tip6-allnodes
fe00::2\tip6-allrouters
"""
MAX_SERVERS, MAX_SEARCHES = 3, 32


def node_file(name: str) -> str:
    try:
        return Path("/etc", name).read_text(errors="replace")
    except OSError:
        return ""


def switch_text() -> str:
    """nsswitch.conf for the node's own programs in the pod network. systemd-resolved would ask the node's servers."""
    return re.sub(r"(?m)^hosts:.*", "hosts: files dns", node_file("nsswitch.conf"))


def resolver_variables(resolv_conf: Path) -> dict[str, str]:
    """For those programs too. With LOCALDOMAIN set, glibc does not ask nscd, which knows no name of the cluster."""
    searches = re.search(r"(?m)^search (.*)", resolv_conf.read_text())
    return {"LOCALDOMAIN": searches[1] if searches else ""}


def hosts_text(plan: Plan, ip: str) -> str:
    """The file as a kubelet writes it."""
    if plan.network.host_network:
        text = f"# Kubernetes-managed hosts file (host network).\n{node_file('hosts').rstrip()}\n"
    elif plan.network.subdomain:
        host = plan.hostname.removesuffix(domain := f".{plan.network.subdomain}.{plan.namespace}.svc.{DOMAIN}")
        text = f"{_STANDARD}{ip}\t{host}{domain}\t{host}\n"
    else:
        text = f"{_STANDARD}{ip}\t{plan.hostname}\n"
    if plan.network.aliases:
        text += "\n# Entries added by HostAliases.\n"
        text += "".join("\t".join((address, *names)) + "\n" for address, names in plan.network.aliases)
    return text


def cluster_hosts_text(names: Mapping[str, tuple[str, ...]], namespace: str) -> str:
    """Lines for the cluster's names, in each form that the search path would have completed."""
    lines = ["\n# The cluster's names. hpk keeps them up to date.\n"]
    for name, addresses in names.items():
        forms = [f"{name}.{DOMAIN}", f"{name}.{DOMAIN}.", name, name.removesuffix(".svc")]
        forms.append(name.removesuffix(f".{namespace}.svc"))
        lines += (f"{address}\t{' '.join(dict.fromkeys(forms))}\n" for address in addresses)
    return "".join(lines)


def write_resolv_conf(path: Path, plan: Plan, *, cluster_dns: bool) -> None:
    rewrite(path, resolv_text(plan, node_file("resolv.conf"), cluster_dns=cluster_dns))


def resolv_text(plan: Plan, node: str, *, cluster_dns: bool) -> str:
    """`node` is the node's file."""
    network = plan.network
    servers, searches, options = _parse(node) if network.dns.source != "none" else ([], [], [])
    if network.dns.source == "cluster" and cluster_dns:
        servers, options = [network.dns_ip], ["ndots:5"]
        searches = [f"{plan.namespace}.svc.{DOMAIN}", f"svc.{DOMAIN}", DOMAIN, *searches]
    elif cluster_dns and network.mode == "overlay":
        servers = [NODE_DNS if server.startswith("127.") or server == "::1" else server for server in servers]
    searches = list(dict.fromkeys([*searches, *network.dns.searches]))[:MAX_SEARCHES]
    servers = list(dict.fromkeys([*servers, *network.dns.servers]))[:MAX_SERVERS]
    options = list({option.partition(":")[0]: option for option in (*options, *network.dns.options)}.values())
    lines = [("search", searches), *(("nameserver", [server]) for server in servers), ("options", options)]
    return "".join(f"{keyword} {' '.join(values)}\n" for keyword, values in lines if values)


def _parse(text: str) -> tuple[list[str], list[str], list[str]]:
    servers: list[str] = []
    searches: list[str] = []
    options: list[str] = []
    for line in text.splitlines():
        match line.partition("#")[0].split():
            case ["nameserver", server, *_]:
                servers.append(server)
            case ["search" | "domain", *domains]:
                searches = [domain.rstrip(".") for domain in domains if domain != "."]
            case ["options", *words]:
                options += words
    return servers, searches, options

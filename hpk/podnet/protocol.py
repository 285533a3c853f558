"""The names on which the kubelet and the members of the pod network agree.

The kubelet publishes the cluster as a directory: small entries (hpk.model.network.DirectoryEntry) under keys, most
of which are IP addresses. An agent asks for a key over the link, and gets the entry then and after each change. Each
entry is also the file network/KEY of the state folder. An agent asks only for what its pod uses, so its cost does
not grow with the cluster.
"""

SHELL = "shell-"  # The link id of `hpk shell` begins with this. That of a further node of a job is UID.INDEX.

# These keys are not IP addresses.
HOSTS = "hosts"  # every name, for pods that have no cluster DNS
MEMBER_NAMES = "shares"  # the names of the member addresses of parallel jobs, and of shells
NODE_PORTS = "node-ports"  # one Service that has every NodePort, for running agents that do not know FRONTENDS
NODES = "nodes"  # the address of each node that has run a pod, under the name "nodes"
# A frontend is a NodePort, a hostPort, or a port of an externalIP or a load balancer. Under its name, this entry has
# the address and the port that it stands for, which are a Service's or a pod's.
FRONTENDS = "frontends"
ANY_NODE = "*"


def frontend_name(protocol: str, ip: str, port: int) -> str:
    return f"{protocol} {ip}:{port}"

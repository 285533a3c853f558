"""`hpk expose --api`: a kubeconfig that works on the user's own computer, through `ssh -L`.

It holds a token, since a client certificate would run out and could not be taken back. The token is signed with a key
that is never renewed, and is void once its ServiceAccount has gone.
"""

import asyncio
import base64
import socket

import yaml

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.expose import check_own_cluster, forwarding
from hpk.config.cluster import ClusterInfo
from hpk.kube.api import Api, ApiError, path_of
from hpk.podnet.exposed import API_SOCKET
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

PORT = 6443  # on the user's computer
ACCOUNT, NAMESPACE = "hpk-laptop", "kube-system"
TOKEN_SECONDS = 10 * 365 * 86400
_ACCOUNTS = path_of("serviceaccounts", NAMESPACE)
_BINDINGS = path_of("rbac.authorization.k8s.io/v1/clusterrolebindings")


def expose_api(folder: ClusterFolder, info: ClusterInfo, namespace: str, port: int | None) -> str:
    """Writes the kubeconfig, and returns the ssh command."""
    check_own_cluster(info)
    if info.host == socket.gethostname() and not (info.sockets / API_SOCKET).exists():
        raise HpkError("the kubelet has not opened the API's socket; run `hpk up`, and see `hpk status`")
    authority = base64.b64encode(folder.certificate("ca").read_bytes()).decode()
    entries = {
        "cluster": {"server": f"https://127.0.0.1:{port or PORT}", "certificate-authority-data": authority},
        "user": {"token": asyncio.run(_new_token(folder))},
        "context": {"cluster": "hpk", "user": "hpk", "namespace": namespace},
    }
    config: Json = {"apiVersion": "v1", "kind": "Config", "current-context": "hpk"}
    config |= {f"{kind}s": [{"name": "hpk", kind: entry}] for kind, entry in entries.items()}
    write_atomically(folder.laptop_kubeconfig, yaml.safe_dump(config).encode())
    return forwarding([(port or PORT, info.sockets / API_SOCKET)], info)


def revoke_api(folder: ClusterFolder, info: ClusterInfo) -> None:
    async def revoke() -> None:
        async with Api(folder.kubeconfig) as api:
            found = [path for path in (_BINDINGS, _ACCOUNTS) if await api.get(f"{path}/{ACCOUNT}")]
            if not found:
                raise HpkError("the API is not exposed")
            for path in found:
                await api.request("DELETE", f"{path}/{ACCOUNT}")

    check_own_cluster(info)
    asyncio.run(revoke())
    folder.laptop_kubeconfig.unlink(missing_ok=True)


async def _new_token(folder: ClusterFolder) -> str:
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "cluster-admin"},
        "subjects": [{"kind": "ServiceAccount", "namespace": NAMESPACE, "name": ACCOUNT}],
    }
    async with Api(folder.kubeconfig) as api:
        for path, body in ((_ACCOUNTS, {}), (_BINDINGS, binding)):
            try:
                await api.request("POST", path, {"metadata": {"name": ACCOUNT}, **body})
            except ApiError as error:
                if error.status != 409:
                    raise
        request = {"spec": {"expirationSeconds": TOKEN_SECONDS}}
        return str((await api.request("POST", f"{_ACCOUNTS}/{ACCOUNT}/token", request))["status"]["token"])

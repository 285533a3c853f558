"""Whether a pod has one user or many, and the owners and modes that its security context gives its volumes."""

import re
from collections.abc import Mapping
from typing import Literal

from hpk.base.records import Json
from hpk.core.podspec.sources import containers_of
from hpk.model.cause import RefusedError

USERS = "slurm-job.hpk.io/users"
_PRIVATE_KEY = re.compile(rb"-----BEGIN [A-Z0-9 ]{0,40}PRIVATE KEY-----")


def wants_many_users(pod: Json, namespace: Mapping[str, str], default: Literal["one", "many"]) -> bool:
    """`namespace` has the annotations of the pod's Namespace. Raises RefusedError."""
    given = {**namespace, **pod["metadata"].get("annotations", {})}.get(USERS, "")
    value = given.lstrip("\ufeff").strip().strip("\"'").lower() or default
    if value not in ("one", "many"):
        raise RefusedError("InvalidAnnotation", f"{USERS} is {given!r}; it must be one or many")
    return value == "many"


def fs_group(pod: Json) -> int | None:
    group: int | None = pod["spec"].get("securityContext", {}).get("fsGroup")
    return group


def extra_groups(pod: Json) -> tuple[int, ...]:
    groups = (fs_group(pod), *pod["spec"].get("securityContext", {}).get("supplementalGroups", ()))
    return tuple(group for group in groups if group is not None)


def token_owner(pod: Json) -> int | None:
    """The runAsUser that all of the pod's containers have, if there is one. Ephemeral containers do not count."""
    default = pod["spec"].get("securityContext", {}).get("runAsUser")
    users: set[int | None] = {
        container.get("securityContext", {}).get("runAsUser", default)
        for role, container in containers_of(pod)
        if role != "ephemeral"
    }
    return users.pop() if len(users) == 1 else None


def token_mode(pod: Json) -> int | None:
    """None leaves a token the mode of its volume."""
    return None if token_owner(pod) is None and fs_group(pod) is None else 0o600


def file_mode(pod: Json, mode: int) -> int:
    return mode if fs_group(pod) is None else mode | 0o440


def one_user_mode(secret: bytes, mode: int) -> int:
    """Close a private key to all but its owner.

    OpenSSH and PostgreSQL accept a key that others can read only if it is root's, as on a kubelet. In a pod with one
    user, it belongs to whoever looks.
    """
    return mode & 0o700 | 0o400 if mode & 0o077 and _PRIVATE_KEY.search(secret) else mode

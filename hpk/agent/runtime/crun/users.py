"""How crun gives a container its user.

In a pod with many users, it just sets the ids. In a pod with one, the agent's namespace has only root. A container of
another user or group joins a user namespace in which that same user has the wanted ids, and a root container that
changes its ids is left to hpk.traps.
"""

import logging
import os
from collections.abc import Callable
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node import owners
from hpk.agent.runtime.node.paths import in_root
from hpk.agent.runtime.users import User, capabilities, group_number, groups_of
from hpk.base import user_namespaces
from hpk.base.records import Json
from hpk.base.user_namespaces import Pair
from hpk.model.plan import Container, Plan
from hpk.podnet.interface import PodNetwork

Spawn = Callable[[Callable[[], int]], int]  # calls a function that starts a process, on the right thread

log = logging.getLogger(__name__)

# A filter kills a program of any instruction set that it does not name.
_ARCHITECTURES = {"x86_64": ("X86_64", "X86"), "aarch64": ("AARCH64", "ARM")}
_CHOWN = {"chown": 1, "fchown": 1, "lchown": 1, "fchownat": 2}  # with the place of the owner among the arguments
_SETUID, _SETGID = ("setuid", "setreuid", "setresuid"), ("setgid", "setregid", "setresgid")
_MOST_GROUPS = 16  # Each makes the filter longer.


class PodUsers:
    def __init__(self, plan: Plan, network: PodNetwork) -> None:
        self.many = plan.many_users
        self._network = network
        self._namespaces: dict[Pair, str] = dict(network.owners)
        self._spawn_root: Spawn | None = None
        self._can_leave_root = True
        if self.many and not user_namespaces.has_many():
            message = "this pod needs many users, and its job gave it one; runtime.template must include parent.sh.j2"
            raise NotReadyError("FailedCreatePodSandBox", message)

    def spawn_for(self, user: User) -> Spawn:
        if self._network.spawner:
            return self._network.spawner.spawn
        if self.many or user.uid:
            return _spawn_here
        if not self._spawn_root:
            from hpk.traps.spawner import spawn_for_root

            try:
                self._spawn_root = spawn_for_root()
            except BlockingIOError:
                raise
            except OSError as error:
                log.warning("processes that leave root will stay root on this node: %s", error)
                self._spawn_root, self._can_leave_root = _spawn_here, False
        return self._spawn_root

    def add_to(self, configuration: Json, container: Container, user: User, root: Path) -> None:
        """Complete an OCI configuration, after `spawn_for`. Raises OSError."""
        keeps_groups = True  # Project storage may be open to one of the real user's groups only.
        if self.many:
            groups = groups_of(root, user, container.security)
            for kind, number in (("uid", user.uid), *(("gid", group) for group in groups)):
                owners.check_mapped(kind, number)
            configuration["process"]["user"]["additionalGids"] = groups
            keeps_groups = (user.uid, groups) == (0, [0])
            _give_terminals_to(configuration, group_number(root, "tty"))
        else:
            self._join_namespace(configuration["linux"], user)
            self._add_filter(configuration["linux"], container, user, root)
            if user.uid == 0:
                _keep_apt_root(root)
        configuration["annotations"] = {"run.oci.keep_original_groups": str(int(keeps_groups))}

    def _join_namespace(self, linux: Json, user: User) -> None:
        """Containers with the same ids share one, since otherwise they could not look into each other's processes."""
        if (ids := (user.uid, user.gid)) == (0, 0):
            return
        if ids not in self._namespaces:
            with user_namespaces.made_for(ids) as folder:
                self._namespaces[ids] = user_namespaces.keep(f"{folder}/user")
        linux["namespaces"].append({"type": "user", "path": self._namespaces[ids]})
        linux["uidMappings"] = [{"containerID": user.uid, "hostID": 0, "size": 1}]
        linux["gidMappings"] = [{"containerID": user.gid, "hostID": 0, "size": 1}]

    def _add_filter(self, linux: Json, container: Container, user: User, root: Path) -> None:
        """With one mapped user some calls can only fail. They get success where they would have it on a kubelet."""
        held = capabilities(container.security) if user.uid == 0 else set()
        pretended = {"CHOWN": tuple(_CHOWN), "SETGID": ("setgroups",)}
        if not self._can_leave_root:
            pretended |= {"SETUID": _SETUID, "SETGID": ("setgroups", *_SETGID)}
        rules = [_pretend(call) for name, calls in pretended.items() if name in held for call in calls]
        if "CHOWN" not in held:
            # On a kubelet a new terminal has the group tty already. Here sshd would give it that, and stop if it fails.
            groups = {group_number(root, "tty"), *container.security.groups[:_MOST_GROUPS]} - {None, user.gid}
            rules += [
                _pretend(call, {place: owner, place + 1: group})
                for call, place in _CHOWN.items()
                for owner in (user.uid, 0xFFFFFFFF)
                for group in groups
                if group is not None
            ]
        if rules:
            linux["seccomp"] = {
                "defaultAction": "SCMP_ACT_ALLOW",
                "architectures": [f"SCMP_ARCH_{name}" for name in _ARCHITECTURES.get(os.uname().machine, ())],
                "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],  # Without this, older kernels slow the program down.
                "syscalls": rules,
            }


def _spawn_here(start: Callable[[], int]) -> int:
    return start()


def _pretend(call: str, arguments: dict[int, int] | None = None) -> Json:
    """A rule under which the call returns 0 and does nothing, if it has those values of 32 bits at those places."""
    conditions = [
        {"index": place, "op": "SCMP_CMP_MASKED_EQ", "value": 0xFFFFFFFF, "valueTwo": value}
        for place, value in (arguments or {}).items()
    ]
    return {"names": [call, f"{call}32"], "action": "SCMP_ACT_ERRNO", "errnoRet": 0, "args": conditions}


def _give_terminals_to(configuration: Json, group: int | None) -> None:
    for mount in configuration["mounts"]:
        if mount["type"] == "devpts" and group is not None and group < user_namespaces.mapped_ids("gid"):
            mount["options"].append(f"gid={group}")


def _keep_apt_root(root: Path) -> None:
    """apt's download user would guard nothing here, and apt checks that it has left root even where it cannot."""
    if (apt := in_root(root, "/etc/apt/apt.conf.d")).is_dir():
        in_root(root, f"/{apt.relative_to(root)}/00hpk").write_text('APT::Sandbox::User "root";\n')

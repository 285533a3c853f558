"""Describes a container as an OCI runtime configuration."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from hpk.agent.runtime.node.paths import Bind, in_mount_order
from hpk.agent.runtime.users import User
from hpk.base.records import Json
from hpk.model.plan import Container, Security

_DEFAULT_CAPABILITIES = """
    AUDIT_WRITE CHOWN DAC_OVERRIDE FOWNER FSETID KILL MKNOD NET_BIND_SERVICE NET_RAW SETFCAP SETGID SETPCAP SETUID
    SYS_CHROOT
"""
_OTHER_CAPABILITIES = """
    AUDIT_CONTROL AUDIT_READ BLOCK_SUSPEND BPF CHECKPOINT_RESTORE DAC_READ_SEARCH IPC_LOCK IPC_OWNER LEASE
    LINUX_IMMUTABLE MAC_ADMIN MAC_OVERRIDE NET_ADMIN NET_BROADCAST PERFMON SYSLOG SYS_ADMIN SYS_BOOT SYS_MODULE SYS_NICE
    SYS_PACCT SYS_PTRACE SYS_RAWIO SYS_RESOURCE SYS_TIME SYS_TTY_CONFIG WAKE_ALARM
"""
# With one mapped user these calls can only fail. They are answered with success where real root would succeed.
_PRETENDED = {
    "CHOWN": ("chown", "fchown", "fchownat", "lchown"),
    "SETUID": ("setuid", "setreuid", "setresuid"),
    "SETGID": ("setgid", "setregid", "setresgid", "setgroups"),
}


def capabilities(security: Security) -> set[str]:
    """Follow containerd's order: ALL is added, ALL is dropped, names are added, and then names are dropped."""
    known = set((_DEFAULT_CAPABILITIES + _OTHER_CAPABILITIES).split())
    held = known if "ALL" in security.add_capabilities else set(_DEFAULT_CAPABILITIES.split())
    if "ALL" in security.drop_capabilities:
        held = set()
    return (held | known.intersection(security.add_capabilities)).difference(security.drop_capabilities)


def process(container: Container, user: User, argv: Sequence[str], env: Mapping[str, str], *, tty: bool) -> Json:
    bounding = sorted(f"CAP_{name}" for name in capabilities(container.security))
    held = bounding if user.uid == 0 else []
    return {
        "args": list(argv),
        "env": [f"{name}={value}" for name, value in env.items()],
        "cwd": str(PurePosixPath("/", container.working_dir)),
        "terminal": tty,
        "user": {"uid": user.uid, "gid": user.gid, "umask": 0o022},
        "capabilities": {"bounding": bounding, "effective": held, "permitted": held},
        "noNewPrivileges": container.security.no_new_privileges,
    }


def configuration(
    container: Container,
    user: User,
    env: Mapping[str, str],
    *,
    root: Path,
    binds: Sequence[Bind],
    hostname: str,
    namespaces: Mapping[str, str],
) -> Json:
    """`namespaces` maps each kind to the path of one to join, or to "" for a new one."""
    linux: Json = {
        "namespaces": [{"type": kind} | ({"path": path} if path else {}) for kind, path in namespaces.items()]
    }
    if (user.uid, user.gid) != (0, 0):
        linux["namespaces"].append({"type": "user"})
        linux["uidMappings"] = [{"containerID": user.uid, "hostID": 0, "size": 1}]
        linux["gidMappings"] = [{"containerID": user.gid, "hostID": 0, "size": 1}]
    held = capabilities(container.security) if user.uid == 0 else set()
    if calls := [call for name, group in _PRETENDED.items() if name in held for call in group]:
        linux["seccomp"] = {
            "defaultAction": "SCMP_ACT_ALLOW",
            "flags": ["SECCOMP_FILTER_FLAG_SPEC_ALLOW"],  # Without this, older kernels slow the program down.
            "syscalls": [{"names": calls, "action": "SCMP_ACT_ERRNO", "errnoRet": 0}],
        }
    return {
        "ociVersion": "1.0.2",
        "root": {"path": str(root), "readonly": container.security.read_only_root},
        "hostname": hostname,
        "process": process(container, user, container.argv, env, tty=container.tty),
        "mounts": _mounts(in_mount_order(binds)),
        "linux": linux,
        "annotations": {"run.oci.keep_original_groups": "1"},  # Project storage may be open to a group only.
    }


def _mounts(binds: Sequence[Bind]) -> list[Json]:
    special = [
        ("/proc", "proc", "nosuid noexec nodev"),
        ("/sys", "sysfs", "nosuid noexec nodev ro"),
        ("/dev", "tmpfs", "nosuid mode=755 size=65536k"),
        ("/dev/pts", "devpts", "nosuid noexec newinstance ptmxmode=0666 mode=0620"),
    ]
    bound = {bind.target for bind in binds}
    return [
        {"destination": target, "type": kind, "source": kind, "options": options.split()}
        for target, kind, options in special
        if target not in bound
    ] + [
        {
            "destination": bind.target,
            "type": "bind",
            "source": bind.source,
            "options": ["rbind", "ro"] if bind.read_only else ["rbind"],
        }
        for bind in binds
    ]

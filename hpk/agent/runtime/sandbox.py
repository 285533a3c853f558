"""What the containers of a pod share, besides its network and volumes."""

import asyncio
import contextlib
import os
import signal
import subprocess
from pathlib import Path

from hpk.agent.runtime import linux
from hpk.agent.runtime.base import NotReadyError
from hpk.agent.runtime.binds import Bind
from hpk.model.plan import Plan
from hpk.podnet.interface import PodNetwork

_SHM_SIZE = 64 << 20
_CGROUPS = Path("/sys/fs/cgroup")
_SAFE = linux.MS_NOSUID | linux.MS_NODEV | linux.MS_NOEXEC


class Sandbox:
    """`folder` is in memory. The containers share the agent's own IPC namespace, which the parent made."""

    def __init__(self, plan: Plan, folder: Path, network: PodNetwork) -> None:
        self._plan = plan
        self._folder = folder
        self._network = network
        self._pause: asyncio.Task[subprocess.Popen[bytes]] | None = None
        self._sysctls_set = not plan.sysctls
        linux.mount_tmpfs(folder / "shm", 0o1777, _SHM_SIZE)
        (folder / "hostname").write_text(plan.hostname + "\n")
        (folder / "mqueue").mkdir()
        with contextlib.suppress(OSError):  # not every kernel has message queues
            linux.mount("mqueue", folder / "mqueue", "mqueue", _SAFE)
        if not os.path.ismount(_CGROUPS):  # crun looks there even when it uses no cgroups
            linux.mount_tmpfs(_CGROUPS, 0o755)

    def binds(self, *, read_only: bool) -> list[Bind]:
        return [
            Bind(str(self._folder / "shm"), "/dev/shm"),
            Bind(str(self._folder / "mqueue"), "/dev/mqueue"),
            Bind(str(self._folder / "hostname"), "/etc/hostname", read_only),
            Bind(str(self._network.hosts), "/etc/hosts"),
            Bind(str(self._network.resolv_conf), "/etc/resolv.conf", read_only),
        ]

    async def sysfs(self) -> list[Bind]:
        """/sys with the pod's interfaces. A container in a nested user namespace may not mount it itself."""
        target, namespace = self._folder / "sys", self._network.namespace
        if not namespace:
            return []

        def work() -> None:
            linux.enter(namespace)
            target.mkdir(exist_ok=True)
            linux.mount("sysfs", target, "sysfs", _SAFE | linux.MS_RDONLY)

        try:
            if not os.path.ismount(target):
                await linux.on_own_thread(work)
        except OSError:  # a part of the node's is hidden, so crun binds that in
            return []
        return [Bind(str(target), "/sys", read_only=True)]

    async def set_sysctls(self) -> None:
        if not self._sysctls_set:
            await linux.on_own_thread(self._write_sysctls)
            self._sysctls_set = True

    async def shared_processes(self) -> str:
        """The PID namespace of shareProcessNamespace."""
        self._pause = self._pause or asyncio.create_task(linux.on_own_thread(_start_pause))
        return f"/proc/{(await asyncio.shield(self._pause)).pid}/ns/pid"

    def _write_sysctls(self) -> None:
        if self._network.namespace:
            linux.enter(self._network.namespace)
        for name, value in self._plan.sysctls.items():
            # As in sysctl(8), the first separator is the one that counts.
            dotted = "/" not in name.partition(".")[0]
            try:
                Path("/proc/sys", name.translate(str.maketrans("./", "/.")) if dotted else name).write_text(value)
            except OSError as error:
                message = f"cannot set the sysctl {name} to {value!r} without privilege: {error.strerror}"
                raise NotReadyError("FailedCreatePodSandBox", message) from error


def _start_pause() -> "subprocess.Popen[bytes]":
    linux.unshare(linux.CLONE_NEWPID)
    return subprocess.Popen(
        ["sleep", "infinity"],
        env={"PATH": os.defpath},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN),  # so the kernel reaps its orphans
    )


async def mount_proc(namespace: str, target: Path) -> None:
    """Mount another PID namespace's /proc, which a container in a nested user namespace may not do itself."""

    def work() -> None:
        linux.enter(namespace)  # for this thread's children
        subprocess.run(
            ["true"],
            env={"PATH": os.defpath},
            preexec_fn=lambda: linux.mount("proc", target, "proc", _SAFE),
            check=True,
        )

    target.mkdir()
    try:
        await linux.on_own_thread(work)
    except subprocess.SubprocessError as error:
        raise OSError(f"cannot mount /proc for {namespace}") from error

"""The fast path for programs on the node's own network, which have no other way to pods and ClusterIPs.

They only connect, and have no address in the pod network, so a server sees the node's. The agent answers the calls of
a hostNetwork pod. Each MPI rank has a small process of its own for that, which imports the rest only when it must.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from hpk.base import libc
from hpk.base.errors import HpkError
from hpk.base.shortage import start_thread
from hpk.model.network import NetworkPlan
from hpk.podnet.fastpath.sockaddr import target_of
from hpk.state.layout import ClusterFolder
from hpk.traps.calls import TrappedCall, wake_on_same_cpu
from hpk.traps.spawner import Spawner

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

    from hpk.podnet.directory import Directory
    from hpk.podnet.fastpath.dispatch import Dispatcher

_RANK_CALLS = frozenset({"connect", "socketcall"})  # Nothing else of MPI's is slowed, and no rank is ever traced.
_POD_CALLS = _RANK_CALLS | {"getpeername", "sigaction"}
_PR_SET_NO_NEW_PRIVS = 38


def open_for_pod(
    plan: NetworkPlan, folder: ClusterFolder, directory: "Directory", loop: "AbstractEventLoop"
) -> "HostFastPath":
    """Raises OSError."""
    return HostFastPath(Spawner(_POD_CALLS), plan, folder, lambda ip: True, (directory, loop))


def open_for_rank(plan: NetworkPlan, folder: ClusterFolder) -> "HostFastPath":
    """Only the cluster's ranges count, so that MPI's own connections wait for no directory. Raises OSError."""
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)  # Outside a user namespace, the kernel takes no filter without this.
    return HostFastPath(Spawner(_RANK_CALLS, ids=False), plan, folder, plan.is_inside, None)


class HostFastPath:
    """`concerns` chooses the addresses to route. Without an `agent`, entries come from the state folder."""

    def __init__(
        self,
        spawner: Spawner,
        plan: NetworkPlan,
        folder: ClusterFolder,
        concerns: Callable[[str], bool],
        agent: "tuple[Directory, AbstractEventLoop] | None",
    ) -> None:
        self.spawner = spawner
        self._plan, self._folder, self._concerns, self._agent = plan, folder, concerns, agent
        with contextlib.ExitStack() as undo:
            undo.callback(spawner.close)
            self._stop = os.eventfd(0)
            self._dispatching = start_thread(self._dispatch)
            undo.pop_all()

    def close(self) -> None:
        os.eventfd_write(self._stop, 1)
        self._dispatching.join()
        self.spawner.close()
        os.close(self._stop)

    def _dispatch(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # A signal would cut a hand-over short.
        wake_on_same_cpu(self.spawner.notifier)
        try:
            while call := self.spawner.wait_for_socket_call(self._stop):
                if self._needs_answer(call) and (dispatcher := self._open_dispatcher()):
                    dispatcher.run(self._stop, call)
                    return
                call.proceed()
        finally:
            os.close(self.spawner.notifier)  # Trapped calls then fail, and do not hang.

    def _needs_answer(self, call: TrappedCall) -> bool:
        with contextlib.suppress(OSError):
            call.unwrap()
            if call.name == "connect" and (target := target_of(call)[1]):
                return self._concerns(target[0])
        return call.name == "sigaction"

    def _open_dispatcher(self) -> "Dispatcher | None":
        try:
            from hpk.podnet.fastpath.dispatch import Dispatcher
            from hpk.podnet.fastpath.host_client import open_connector

            client = open_connector(self._plan, self._folder, self._concerns, self._agent)
        except (OSError, HpkError) as error:  # The program's other connections must go on.
            print(f"hpk: cannot reach the pod network: {error}", file=sys.stderr)
            return None
        return Dispatcher(client.state, self.spawner, client, None)

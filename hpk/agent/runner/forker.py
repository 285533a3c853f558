"""The forker: a process that has done once what each agent would, and forks a keeper for each pod that it is told of.

It has no thread and no event loop, so a fork of it is safe. templates/forker.sh.j2 prepares its surroundings as a
pod's script would. Its standard input is a socket to the runner, and it ends when that closes. Its pods go on.
"""

import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import socket
import ssl
import sys
from pathlib import Path

from hpk.agent.runner.images import SharedImages
from hpk.agent.runner.keeper import keep
from hpk.base import records
from hpk.base.errors import HpkError
from hpk.link.tls import SERVER_NAME, link_identity
from hpk.model.messages import PlanMessage, ReportMessage
from hpk.model.plan import Plan
from hpk.model.variables import JobVariables
from hpk.state.files import read_record
from hpk.state.layout import ClusterFolder, Contact, PodFolder
from hpk.tools.paths import Tools

# An agent imports these only when it needs them, and most do.
_USUAL = (
    "hpk.agent.runtime.crun.runtime",
    "hpk.podnet.device",
    "hpk.podnet.fastpath.start",
    "hpk.podnet.fastpath.dispatch",
    "hpk.podnet.modes.host",
    "hpk.podnet.modes.overlay",
    "hpk.traps.spawner",
    "encodings.idna",
)
_LONGEST_REQUEST = 1 << 16


def main() -> None:
    scratch = Path(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})  # A keeper must lose none.
    signal.signal(signal.SIGCHLD, _reap)
    for name in _USUAL:
        importlib.import_module(name)
    signal.valid_signals = functools.cache(signal.valid_signals)  # It is slow, and asyncio calls it for each handler.
    signal.valid_signals()
    records.prepare(PlanMessage, ReportMessage, Contact)
    gc.freeze()  # Otherwise each agent's first collection would copy all the pages that it shares.
    line, images, is_warm = socket.socket(fileno=0), SharedImages(scratch / "images"), False
    while request := line.recv(_LONGEST_REQUEST):
        root, variables = json.loads(request)
        pod = PodFolder(Path(root))
        variables |= JobVariables(images=str(images.folder)).environment()
        with contextlib.suppress(OSError, HpkError):  # The agent meets any such trouble again, and names it.
            if plan := read_record(pod.plan, Plan):
                for image in (container.image for container in plan.containers if container.image):
                    images.offer(image, Tools(Path(plan.tools)))
            link_identity(pod.cluster, server=False).context()
            if not is_warm:
                is_warm = True
                _rehearse_handshake(pod.cluster)
        try:
            pid = os.fork() or keep(pod, scratch.parent, variables)
        except OSError:
            pid = 0
        line.send(b"%d" % pid)


def _rehearse_handshake(cluster: ClusterFolder) -> None:
    """OpenSSL sets each algorithm up at its first use, which costs more than a handshake. This one stays in memory."""
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = link_identity(cluster, server=False).context().wrap_bio(back, there, server_hostname=SERVER_NAME)
    server = link_identity(cluster, server=True).context().wrap_bio(there, back, server_side=True)
    for end in (client, server, client):
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()


def _reap(*_: object) -> None:
    """If the kernel were left to do this, the pods' CPU time would be missing from the job's."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass

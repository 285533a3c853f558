"""The forker: a process that has imported the agent once, and forks a keeper for each pod that its runner names.

It has no thread and no event loop, so a fork of it is safe. templates/forker.sh.j2 prepares its surroundings as a
pod's script would. Its standard input is a socket to the runner, and it ends when that closes. Its pods go on.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
from pathlib import Path

from hpk.agent.runner.keeper import keep
from hpk.state.layout import PodFolder

# An agent imports these only when it needs them, and most do.
_USUAL = (
    "hpk.agent.runtime.crun.runtime",
    "hpk.podnet.device",
    "hpk.podnet.modes.host",
    "hpk.podnet.modes.overlay",
    "encodings.idna",
)
_LONGEST_REQUEST = 1 << 16


def main() -> None:
    scratch = Path(sys.argv[1])
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})  # A keeper must lose none.
    signal.signal(signal.SIGCHLD, _reap)
    for name in _USUAL:
        importlib.import_module(name)
    gc.freeze()  # Otherwise each agent's first collection would copy all the pages that it shares.
    line = socket.socket(fileno=0)
    while request := line.recv(_LONGEST_REQUEST):
        root, variables = json.loads(request)
        try:
            pid = os.fork() or keep(PodFolder(Path(root)), scratch.parent, variables)
        except OSError:
            pid = 0
        line.send(b"%d" % pid)


def _reap(*_: object) -> None:
    """If the kernel were left to do this, the pods' CPU time would be missing from the job's."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass

"""The two programs that carry a call of srun out of the pod network. srun.py sets them up.

The stand-in runs in the pod network. It sends its standard streams and its call to the relay, and then a byte for each
signal. The relay runs the real srun on the node's network, and answers with one byte, the exit status.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from hpk.base.errors import HpkError
from hpk.podnet.trial import enter_user_namespace

_PASSED_ON = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "WINCH")


def main() -> int:
    role, *words = sys.argv[1:]
    try:
        return _stand_in(Path(words[0]), words[1:]) if role == "stand-in" else _relay(int(words[0]), int(words[1]))
    except (OSError, HpkError) as error:
        print(f"srun: error: hpk cannot run it on the node: {error}", file=sys.stderr)
        return 1


@contextlib.contextmanager
def address_in(folder: Path) -> Iterator[str]:
    """The socket's path, which must be short however long the folder's is."""
    opened = os.open(folder, os.O_PATH)
    try:
        yield f"/proc/self/fd/{opened}/srun.socket"
    finally:
        os.close(opened)


def _standard_input() -> int:
    """The real srun is outside the shell's job control, so in the background it would take what the user types."""
    with contextlib.suppress(OSError):  # The input is not this process's terminal.
        if os.tcgetpgrp(0) != os.getpgrp():
            return os.open(os.devnull, os.O_RDONLY)
        signal.signal(signal.SIGTSTP, signal.SIG_IGN)
    return 0


def _stand_in(folder: Path, argv: list[str]) -> int:
    with socket.socket(socket.AF_UNIX) as line:
        with address_in(folder) as address:
            line.connect(address)
        socket.send_fds(line, [b"\0"], [_standard_input(), 1, 2])
        line.sendall(json.dumps([argv, dict(os.environ), os.getcwd(), os.umask(0o077)]).encode() + b"\n")
        for name in _PASSED_ON:
            signal.signal(signal.Signals[f"SIG{name}"], lambda number, _: line.send(bytes([number])))
        status = line.recv(1)
    return status[0] if status else 1


def _relay(uid: int, gid: int) -> int:
    """Its standard input is the connection. The stand-in's streams then take the place of its own."""
    line = socket.socket(fileno=os.dup(0))
    for own, given in enumerate(socket.recv_fds(line, 1, 3)[1]):
        os.dup2(given, own)
        os.close(given)
    reader = line.makefile("rb")
    argv, env, folder, umask = json.loads(reader.readline())
    env.pop("LOCALDOMAIN", None)
    enter_user_namespace(uid, gid)
    srun = subprocess.Popen(argv, env=env, cwd=folder if os.path.isdir(folder) else "/", umask=umask)

    def pass_on_signals() -> None:
        while number := reader.read(1):
            srun.send_signal(number[0])
        srun.terminate()  # The stand-in was killed. On this signal srun gives its allocation back.

    threading.Thread(target=pass_on_signals, daemon=True).start()
    code = srun.wait()
    with contextlib.suppress(ConnectionError):
        line.send(bytes([code if code >= 0 else 128 - code]))
    os._exit(0)  # The thread holds the reader, which the interpreter would wait for.

"""The two programs that carry a call of srun out of the pod network. host_srun.py sets them up.

The stand-in runs in the container. It sends its standard streams and its call to the relay, and then a byte for each
signal. The relay runs the real srun beside the agent, and answers with one byte, the exit status.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import threading

from hpk.base.errors import HpkError
from hpk.podnet.trial import enter_user_namespace

_PASSED_ON = ("INT", "TERM", "HUP", "QUIT", "USR1", "USR2", "WINCH")


def main() -> int:
    role, *words = sys.argv[1:]
    try:
        return _stand_in(words[0], words[1:]) if role == "stand-in" else _relay(int(words[0]), int(words[1]))
    except (OSError, HpkError) as error:
        print(f"srun: error: hpk cannot run it on the node: {error}", file=sys.stderr)
        return 1


def _stand_in(address: str, argv: list[str]) -> int:
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"\0"], [0, 1, 2])
        line.sendall(json.dumps([argv, dict(os.environ), os.getcwd()]).encode() + b"\n")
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
    argv, env, folder = json.loads(reader.readline())
    env.pop("LOCALDOMAIN", None)
    enter_user_namespace(uid, gid)
    srun = subprocess.Popen(argv, env=env, cwd=folder if os.path.isdir(folder) else "/")

    def pass_on_signals() -> None:
        while number := reader.read(1):
            srun.send_signal(number[0])
        srun.terminate()  # The stand-in was killed. On this signal srun gives its allocation back.

    threading.Thread(target=pass_on_signals, daemon=True).start()
    code = srun.wait()
    with contextlib.suppress(ConnectionError):
        line.send(bytes([code if code >= 0 else 128 - code]))
    os._exit(0)  # The thread holds the reader, which the interpreter would wait for.

"""Runs srun and mpiexec for the agent. The batch script starts it outside the parent, where the uid is the real one.

Each connection brings a command, the job's library path and three streams, and then signal numbers. It is answered
with the exit code. The launcher ends when its standard input does.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from hpk.base.shortage import RETRY_SECONDS, start_thread_soon

SOCKET = "launcher"
MAX_REQUEST = 1 << 17
_WIND_UP_SECONDS = 3


def address(scratch: Path) -> str:
    """Return a path for the socket that is short enough, wherever the scratch folder is."""
    return f"/proc/self/fd/{os.open(scratch, os.O_PATH)}/{SOCKET}"


def _serve(connection: socket.socket) -> None:
    with connection:
        request, streams, _, _ = socket.recv_fds(connection, MAX_REQUEST, 3)
        if not request:
            return
        argv, library_path = json.loads(request)
        env = os.environ | {"LD_LIBRARY_PATH": library_path}
        try:
            process = subprocess.Popen(argv, stdin=streams[0], stdout=streams[1], stderr=streams[2], env=env)
        except OSError as error:
            connection.send(json.dumps({"error": str(error)}).encode())
            return
        finally:
            for stream in streams:
                os.close(stream)
        start_thread_soon(functools.partial(_obey, connection.dup(), process))
        with contextlib.suppress(OSError):
            connection.send(b"{}")
        code = process.wait()
        with contextlib.suppress(OSError):
            connection.send(b"%d" % (code if code >= 0 else 128 - code))


def _obey(connection: socket.socket, process: "subprocess.Popen[bytes]") -> None:
    with connection, contextlib.suppress(OSError):
        while number := connection.recv(16):
            process.send_signal(int(number))
    for stop in (process.terminate, process.kill):
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_WIND_UP_SECONDS)
        stop()


def _accept(listener: socket.socket) -> None:
    while True:
        connection = listener.accept()[0]
        while True:
            try:  # It is no daemon, so that the launcher outlasts its commands.
                threading.Thread(target=_serve, args=(connection,), daemon=False).start()
                break
            except RuntimeError:
                time.sleep(RETRY_SECONDS)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # Commands would inherit SIG_IGN.
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(address(Path(sys.argv[1])))
    listener.listen()
    start_thread_soon(lambda: _accept(listener))
    sys.stdin.read()

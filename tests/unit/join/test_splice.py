"""How `hpk join --tunnel` connects its SSH session to the gateway."""

import contextlib
import os
import random
import socket
import subprocess
import sys
import threading

import pytest

from hpk.join.invitation import GREETING

SPLICE = """
import asyncio, socket, sys
from hpk.commands.join import _splice
asyncio.run(_splice(socket.socket(fileno=int(sys.argv[1]))))
"""


@pytest.mark.parametrize("session", ["pipes", "one socket"])  # sshd gives either, depending on how it was built
@pytest.mark.parametrize("ended_by", ["gateway", "chart"])
def test_bytes_pass_both_ways_at_once_until_either_side_ends(session, ended_by):
    gateway, theirs = socket.socketpair()
    if session == "pipes":
        (stdin, inward), (outward, stdout) = os.pipe(), os.pipe()
    else:
        stdin, inward = (end.detach() for end in socket.socketpair())
        stdout, outward = os.dup(stdin), os.dup(inward)
    data = random.Random(0).randbytes(3 << 20)

    def echo():
        with gateway:
            left = len(data)
            while (left or ended_by == "chart") and (piece := gateway.recv(1 << 16)):
                gateway.sendall(piece)
                left -= len(piece)

    argv = [sys.executable, "-c", SPLICE, str(theirs.fileno())]
    process = subprocess.Popen(argv, stdin=stdin, stdout=stdout, pass_fds=[theirs.fileno()])
    with contextlib.ExitStack() as stack:
        stack.callback(process.kill)
        for descriptor in (stdin, stdout, theirs.detach()):
            os.close(descriptor)
        with open(inward, "wb") as writer, open(outward, "rb") as reader:
            threading.Thread(target=echo, daemon=True).start()
            threading.Thread(target=lambda: (writer.write(data), writer.flush()), daemon=True).start()
            assert reader.read(len(GREETING) + len(data)) == GREETING + data
            if ended_by == "gateway":
                assert reader.read() == b""
        assert process.wait() == 0

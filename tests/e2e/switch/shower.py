"""Usage: shower.py COMMAND... server|client COUNT. Runs a storm program, and signals its threads at about 2 kHz."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import time

partner, serving = int(os.environ["PARTNER"]), sys.argv[-2] == "server"
if not serving:
    assert os.read(partner, 1)
program = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE)
assert program.stdout.readline() == b"armed\n"
if serving:
    assert program.stdout.readline() == b"ready\n"
    os.write(partner, b"x")
tgkill, turn = ctypes.CDLL(None).tgkill, 0
while program.poll() is None:
    with contextlib.suppress(OSError):
        threads = os.listdir(f"/proc/{program.pid}/task")[:8]
        tgkill(program.pid, int(threads[turn % len(threads)]), signal.SIGUSR1)
    turn += 1
    time.sleep(0.0004)
# Python puts the default action back as it ends, and prints a traceback if it has failed.
sys.exit(0 if program.returncode == -signal.SIGUSR1 else program.returncode)

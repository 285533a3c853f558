"""Signals from the batch script.

The script cannot signal the agent directly: it does not know the agent's pid, and PID 1 drops any signal that
comes before its handler is set. So it writes their names to a FIFO, where they wait.
"""

import asyncio
import os
import signal
from pathlib import Path

from hpk.agent.runtime.scratch import FIFO

_ORPHANED = 128 + signal.SIGKILL


def relay(scratch: Path) -> None:
    """Raise each signal that the script has had, or will have. Call this once the handlers are set."""
    fifo = os.open(scratch / FIFO, os.O_RDONLY | os.O_NONBLOCK)

    def read() -> None:
        try:
            names = os.read(fifo, 1 << 16)
        except BlockingIOError:
            return
        if not names:
            # The script was killed, so Slurm counts the job as ended and no longer tracks these processes.
            os._exit(_ORPHANED)
        for name in names.decode().split():
            signal.raise_signal(signal.Signals[f"SIG{name}"])

    asyncio.get_running_loop().add_reader(fifo, read)
    read()

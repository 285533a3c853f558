"""A job step that cleans up after an `hpk run` that Slurm has killed: `python -m hpk.controlplane.sweeper FOLDER`.

Where Slurm tracks jobs with cgroups, it kills a whole step as soon as the step's first process ends, and a batch
script's shell ends at scancel's SIGTERM. A step of its own that ignores the signal is given KillWait.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from hpk.backends.pools.steps import overlapping_step
from hpk.base.python import module_command
from hpk.controlplane import temporary
from hpk.slurm.commands import clean_environment
from hpk.state.layout import ClusterFolder

# Takes a pipe that closes when `hpk run` ends, the folder, and the command that removes it.
_WAIT = """
trap '' HUP INT QUIT PIPE TERM USR1 USR2
exec <"$1" || exit
echo ready
exec &>/dev/null
read -r
[[ ! -e $2 ]] || exec "${@:3}"
"""


@contextlib.contextmanager
def standing_by(folder: ClusterFolder, job_id: str) -> Iterator[None]:
    """Removes the folder if this process is killed inside the block. The run does not wait for the step."""
    node = os.environ.get("SLURMD_NODENAME")
    if not node or "/step_" not in Path("/proc/self/cgroup").read_text():
        yield
        return
    with contextlib.ExitStack() as stack:
        ends = os.pipe()
        for end in ends:
            stack.callback(os.close, end)
        script = ("bash", "-c", _WAIT, "hpk-sweeper", f"/proc/{os.getpid()}/fd/{ends[0]}", str(folder.root))
        with contextlib.suppress(OSError):  # then a later run removes what is left
            srun = subprocess.Popen(
                [*overlapping_step(job_id, "hpk-sweeper", node), *script, *module_command(__name__, folder.root)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=clean_environment(),
                start_new_session=True,
            )
            stack.callback(srun.terminate)
            threading.Thread(target=_detach, args=(srun,), daemon=True).start()
        yield


def _detach(srun: subprocess.Popen[bytes]) -> None:
    """Kill srun and its helper process together once the step runs, which leaves the step alive.

    On SIGTERM srun would kill the step, and so would the helper if srun alone were killed.
    """
    with srun:
        if srun.stdout and b"ready\n" in srun.stdout:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(srun.pid, signal.SIGKILL)


if __name__ == "__main__":
    deadline = time.monotonic() + temporary.PATIENCE
    temporary.dispose(ClusterFolder(Path(sys.argv[1])), lambda: time.monotonic() > deadline)

"""A forked pod's keeper. It does what templates/job.sh.j2 does for other pods, without starting a program.

It makes the scratch folder and the namespaces, forks the agent as their PID 1, passes signals on to it, and at the end
clears up and leaves the exit status.
"""

import contextlib
import ctypes
import os
import signal
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from hpk.agent import main as agent
from hpk.agent.runtime.node import linux, procfs
from hpk.agent.runtime.node.scratch import FIFO, scratch_folder
from hpk.base import libc
from hpk.state.files import read_tail, write_atomically
from hpk.state.layout import PodFolder

_CLONE_NEWIPC, _MS_SLAVE, _PR_SET_PDEATHSIG = 0x8000000, 0x80000, 1
_WATCH_SECONDS = 5


def keep(folder: PodFolder, base: Path, variables: Mapping[str, str]) -> NoReturn:
    """Call it in a new process of the forker. `base` is where scratch folders go."""
    try:
        _set_title("hpk-pod", str(folder.script))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGCHLD})
        os.environ.update(variables)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        output = os.open(folder.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.dup2(output, 1)
        os.dup2(output, 2)
        with contextlib.ExitStack() as stack:
            try:
                scratch = stack.enter_context(scratch_folder(base, "pod"))
            except OSError as error:
                print(f"hpk: cannot write to {base}: {error.strerror}; set runtime.scratch", file=sys.stderr)
                status = 1
            else:
                status = _run_agent(folder, scratch)
        # If another launch holds the pod, that one says how it ended.
        if status != agent.TWIN and (read_tail(folder.lock) or "") in ("", variables["HPK_JOB_ID"]):
            write_atomically(folder.exit, b"%d\n" % status)
    except OSError as error:
        print(f"hpk's runner: {error}", file=sys.stderr)
    except BaseException:  # noqa: BLE001 - nothing may return into the forker's loop
        traceback.print_exc()
    finally:
        os._exit(0)


def _run_agent(folder: PodFolder, scratch: Path) -> int:
    uid, gid, job = os.getuid(), os.getgid(), int(os.environ["HPK_RUNNERS_PID"])
    libc.unshare(libc.CLONE_NEWUSER | libc.CLONE_NEWPID)
    for name, text in (("setgroups", "deny"), ("uid_map", f"0 {uid} 1"), ("gid_map", f"0 {gid} 1")):
        Path("/proc/self", name).write_text(text)
    fifo = os.open(scratch / FIFO, os.O_WRONLY)
    pid = os.fork() or _be_agent(folder, scratch)
    while True:
        heard = signal.sigtimedwait((signal.SIGCHLD, *agent.SIGNALS), _WATCH_SECONDS)
        if heard and heard.si_signo != signal.SIGCHLD:
            os.write(fifo, f"{signal.Signals(heard.si_signo).name.removeprefix('SIG')}\n".encode())
        elif not heard and not procfs.stat(job):  # Slurm may have lost track of a keeper whose forker has died.
            os.kill(pid, signal.SIGKILL)
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code


def _be_agent(folder: PodFolder, scratch: Path) -> NoReturn:
    try:
        libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.closerange(3, max(map(int, os.listdir("/proc/self/fd"))) + 1)
        _set_title(agent.__name__, str(folder.root))
        libc.unshare(libc.CLONE_NEWNS | _CLONE_NEWIPC)
        linux.mount("none", Path("/"), flags=linux.MS_REC | _MS_SLAVE)
        linux.mount("proc", Path("/proc"), "proc", linux.MS_SAFE)
        signal.pthread_sigmask(signal.SIG_SETMASK, agent.SIGNALS)
        sys.argv[1:] = str(folder.root), str(scratch)
        agent.main()
    except SystemExit as error:
        print(error, file=sys.stderr)
    except BaseException:  # noqa: BLE001 - nothing may return into the keeper
        traceback.print_exc()
    finally:
        os._exit(1)


def _set_title(*words: str) -> None:
    """Replace the command line that `ps` shows, and by which a runner finds the pod. The forker's is the longer."""
    start, end = map(int, procfs.read("/proc/self/stat").rpartition(b")")[2].split()[45:47])
    ctypes.memmove(start, b"\0".join(map(os.fsencode, words)).ljust(end - start, b"\0"), end - start - 1)

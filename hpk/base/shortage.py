"""Copes with a shortage of tasks.

Processes and threads count against one limit for all of a user's jobs on a node, so another job can use them up for a
while. That says nothing about the code that meets it, which should wait.
"""

import errno
import os
import threading
import time
from collections.abc import Callable

RETRY_SECONDS = 0.5
SHORTAGE = "the user may start no more processes or threads on this node for now"
_ENOUGH = 4  # for crun to start a shell that runs one program


def start_thread(work: Callable[[], object]) -> threading.Thread:
    """Raises BlockingIOError in a shortage, as a fork does."""
    thread = threading.Thread(target=work, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from error
    return thread


def start_thread_soon(work: Callable[[], object]) -> None:
    """Try until the thread starts. On an event loop the later tries are made in the background; elsewhere it blocks."""
    while True:
        try:
            start_thread(work)
            return
        except BlockingIOError:
            import asyncio  # A rank has no loop, and would start more slowly if this were imported at the top.
        try:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, start_thread_soon, work)
            return
        except RuntimeError:
            time.sleep(RETRY_SECONDS)


def short_of_tasks() -> bool:
    """Find out by trying, since the limit may be an rlimit, a cgroup's or the kernel's."""
    release, threads = threading.Event(), []
    try:
        for _ in range(_ENOUGH):
            threads.append(start_thread(release.wait))
    except BlockingIOError:
        return True
    finally:
        release.set()
        for thread in threads:
            thread.join()
    return False


def is_shortage(problem: object) -> bool:
    """Whether a shortage may explain an error, or what a program said when it failed."""
    return os.strerror(errno.EAGAIN) in str(problem) or short_of_tasks()

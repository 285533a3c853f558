"""Programs that leave root, each in its own way. Each runs in a process of its own, and checks what it then sees."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback

LIBC = ctypes.CDLL(None)
PR_SET_KEEPCAPS = 8


def status(field):
    with open("/proc/thread-self/status") as lines:
        return next(line.split()[1] for line in lines if line.startswith(f"{field}:"))


def ids():
    return (*os.getresuid(), *os.getresgid())


def ids_of_a_program():
    script = "id -u; id -g"
    return subprocess.check_output(["sh", "-c", script], text=True).split()


def refused(call, *arguments):
    try:
        call(*arguments)
    except PermissionError:
        return True
    return False


def leave(uid=1000, gid=2000):
    os.setgid(gid)
    os.setuid(uid)


def second_thread():
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()


def for_good():
    leave()
    assert ids() == (1000, 1000, 1000, 2000, 2000, 2000)
    assert refused(os.setuid, 0) and refused(os.seteuid, 0) and refused(os.setgid, 0) and refused(os.setuid, 5)
    os.setuid(1000)
    assert int(status("CapEff"), 16) == 0
    assert (status("Uid"), status("Gid"), os.stat(f"/proc/{os.getpid()}").st_uid) == ("1000", "2000", 1000)
    assert (status("TracerPid") == "0") == (sys.argv[1] == "listener")
    assert ids_of_a_program() == ["1000", "2000"]


def for_a_while():
    for _ in range(40):  # more often than user namespaces can nest
        os.setegid(7)
        os.seteuid(8)
        assert ids() == (0, 8, 0, 0, 7, 0) and (os.getuid(), os.geteuid()) == (0, 8)
        assert refused(os.seteuid, 9)
        os.seteuid(0)
        os.setegid(0)
    assert ids() == (0,) * 6 and int(status("CapEff"), 16)
    assert (status("TracerPid") == "0") == (sys.argv[1] == "listener")


def with_threads():
    second_thread()
    leave()
    seen = []
    thread = threading.Thread(target=lambda: seen.append(ids()))
    thread.start()
    thread.join()
    assert seen == [ids()] == [(1000, 1000, 1000, 2000, 2000, 2000)]
    assert ids_of_a_program() == ["1000", "2000"]


def with_threads_for_long():
    second_thread()
    os.seteuid(5)
    before = int(status("voluntary_ctxt_switches"))
    for _ in range(30_000):
        os.getppid()
    assert int(status("voluntary_ctxt_switches")) - before < 10_000, "it still stops at each call"
    assert os.geteuid() == 5
    os.seteuid(0)
    leave()
    assert os.getuid() == 1000 and refused(os.setuid, 0)
    assert ids_of_a_program() == ["1000", "2000"]


def exec_from_another_thread():
    def work():
        leave()
        os.execvp("sh", ["sh", "-c", "[ $(id -u):$(id -g) = 1000:2000 ] && grep -q '^Uid:.1000' /proc/$$/status"])

    threading.Thread(target=work).start()
    time.sleep(600)


def in_a_chroot():
    os.chroot(tempfile.gettempdir())
    leave()
    assert ids() == (1000, 1000, 1000, 2000, 2000, 2000) and refused(os.setuid, 0)


def keeping_capabilities():
    LIBC.prctl(PR_SET_KEEPCAPS, 1, 0, 0, 0)
    os.setresuid(5, 5, 5)
    os.setresgid(6, 6, 6)
    assert ids_of_a_program() == ["5", "6"]


def in_a_child():
    assert subprocess.check_output(["id", "-u"], user=77, group=78, text=True) == "77\n"
    assert subprocess.check_output(["id", "-g"], group=78, text=True) == "78\n"
    assert ids() == (0,) * 6


def twice():
    os.setgid(5)
    code = "import os; os.setuid(6); assert (os.getuid(), os.getgid(), os.stat('/proc/self/fd').st_uid) == (6, 5, 6)"
    os.execv(sys.executable, [sys.executable, "-ISc", code])


def without_the_capability():
    data = (ctypes.c_uint32 * 6)()
    LIBC.capset((ctypes.c_uint32 * 2)(0x20080522, 0), data)
    assert refused(os.setuid, 5) and refused(os.setgid, 5)


def under_signals():
    signal.signal(signal.SIGALRM, lambda *_: None)
    os.seteuid(5)
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
    for number in range(1, 300):
        os.setresuid(-1, 5, 5 * (number % 2))
        assert os.getresuid() == (0, 5, 5 * (number % 2))
    os.setresuid(5, 5, 5)
    assert ids_of_a_program() == ["5", "0"]
    assert signal.pthread_sigmask(signal.SIG_BLOCK, ()) == set()


PROGRAMS = (
    *(for_good, for_a_while, with_threads, with_threads_for_long, exec_from_another_thread, in_a_chroot),
    *(keeping_capabilities, in_a_child, twice, without_the_capability, under_signals),
)

if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for program in PROGRAMS:
        if not (child := os.fork()):
            try:
                program()
            except BaseException:  # noqa: BLE001
                traceback.print_exc()
                os._exit(1)
            os._exit(0)
        print(program.__name__, os.waitpid(child, 0)[1], flush=True)

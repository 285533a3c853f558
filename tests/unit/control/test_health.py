import os
import signal
import socket
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.controlplane import health
from hpk.controlplane.diagnosis import SUPERVISOR, cause_in, diagnose
from hpk.controlplane.health import Health
from hpk.state import notices
from hpk.state.layout import ClusterFolder


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.create_server("socket", family=socket.AF_UNIX) as listener:
        yield listener


def seconds_to_restart(watched):
    return next(seconds for seconds in range(2, 1000, 2) if watched.check(2))


def answer_once(watched, server):
    assert not watched.check(2)
    server.accept()[0].close()
    assert not watched.check(2) and watched.responding


def test_a_component_that_stops_answering_is_restarted(server):
    watched = Health(os.getpid(), "socket")
    answer_once(watched, server)
    assert seconds_to_restart(watched) == health.PROBE_EVERY + health.HUNG_AFTER - 2
    assert not watched.responding
    watched.close()


def test_one_that_is_starting_gets_longer(server):
    watched = Health(os.getpid(), "socket")
    assert seconds_to_restart(watched) == health.FIRST_ANSWER
    watched.close()
    not_listening = Health(os.getpid(), "absent")
    assert not any(not_listening.check(2) for _ in range(1000))


def test_a_lost_socket_is_noticed_at_once(server):
    watched = Health(os.getpid(), "socket")
    answer_once(watched, server)
    os.unlink("socket")
    assert "lost its socket" in watched.check(0)


def test_a_stopped_process_is_noticed_without_an_endpoint():
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED)
            assert seconds_to_restart(Health(process.pid, None)) == health.HUNG_AFTER
        finally:
            process.kill()


STACK = "\ngoroutine 1 [running]:\nmain.main()\n\t/src/main.go:28 +0x25\n" * 50
ENDED = f"{SUPERVISOR}it ended with status 2\n"


@pytest.mark.parametrize(
    ("component", "log", "cause", "advice"),
    [
        (
            "apiserver",
            f"runtime: failed to create new OS thread (have 5 already; errno=11)\nfatal error: newosproc\n{STACK}",
            "runtime: failed to create new OS thread (have 5 already; errno=11); fatal error: newosproc",
            "ulimit -u",
        ),
        ("coredns", f"runtime/cgo: pthread_create failed: no\nSIGABRT: abort\n{STACK}", "pthread_create", "ulimit -u"),
        ("apiserver", f"fatal error: failed to reserve page summary memory\n{STACK}", "failed to reserve", "ulimit -v"),
        (
            "etcd",
            '{"level":"panic","msg":"failed to open database","error":"cannot allocate memory","stacktrace":"x"}\n'
            f"panic: failed to open database\n{STACK}",
            "failed to open database: cannot allocate memory",
            "ulimit -v",
        ),
        ("etcd", f"panic: freepages: failed to get all reachable pages\n{STACK}", "freepages", "hpk restore"),
        ("apiserver", "Error: unknown flag: --nonsense\n", "unknown flag: --nonsense", "cluster.apiserver_flags"),
        (
            "apiserver",
            'E1225 10:00:00.1   77 run.go:72] "command failed" err="listen tcp :1: bind: address already in use"\n',
            '"command failed" err="listen tcp',
            "taken its port",
        ),
        (
            "kubelet",
            "Traceback (most recent call last):\n    | OSError: [Errno 24] Too many open files\n    +-------\n",
            "OSError: [Errno 24]",
            "ulimit -n",
        ),
        ("kubelet", f"Error: old\n{ENDED}{SUPERVISOR}kubelet was ended by signal SIGKILL\n", "SIGKILL", "a cgroup"),
    ],
)
def test_a_failure_is_told_by_its_cause_and_cure(tmp_path, component, log, cause, advice):
    folder = ClusterFolder(tmp_path)
    folder.logs.mkdir()
    folder.log(component).write_text(log if SUPERVISOR in log else f"Error: of an earlier run\n{ENDED}{log}{ENDED}")
    first, second = diagnose(folder, component).splitlines()
    assert cause in first and advice in second and "goroutine" not in first


@given(st.lists(st.sampled_from([ENDED, STACK, '{"level"', '{"level":1}\n', "panic: x\n"]) | st.text()).map("".join))
def test_any_log_gives_one_short_line(log):
    assert len(cause_in(log)) <= 500 and "\n" not in cause_in(log)


def test_a_notice_stands_until_it_is_withdrawn(tmp_path):
    folder = ClusterFolder(tmp_path)
    notices.post(folder, "owner ns/web", "first")
    notices.post(folder, "owner ns/web", "second")
    assert notices.read_notices(folder) == {"owner ns/web": "second"}
    notices.withdraw(folder, "owner ns/web")
    assert not notices.read_notices(folder)

"""The container runner, with a fake runtime on the simulated clock."""

import asyncio
import errno
import os
import signal
import types
from unittest import mock

import pytest

from hpk.agent import container as runner_module
from hpk.agent.container import ContainerRunner, PodDependencies
from hpk.agent.probes import prober
from hpk.agent.runtime.interface import NotReadyError, StartError
from hpk.base.tasks import TaskSet, now
from hpk.core.lifecycle.actions import next_actions
from hpk.model.plan import HOST_IP, POD_IP, Container, Handler, Mount, Plan, Probe
from hpk.state.layout import PodFolder
from tests.unit.clock import simulate
from tests.unit.pods import IMAGE

TERM, KILL = signal.SIGTERM, signal.SIGKILL
CHECK = Handler("exec", ("check",))


class FakeProcess:
    """Runs until the test ends it, or until a signal comes that it does not ignore."""

    def __init__(self, runtime):
        self.runtime = runtime
        self.stdout, self.stderr = asyncio.StreamReader(), None
        self.code = asyncio.get_running_loop().create_future()
        self.signals, self.ignores = [], ()
        self.message, self.out_of_memory, self.removed, self.spent = "", False, False, (1.5, 1 << 20)

    def exit(self, code, output=b""):
        self.stdout.feed_data(output)
        self.stdout.feed_eof()
        self.code.set_result(code)

    def signal(self, number):
        if not self.code.done():
            self.signals.append((now(), number))
            if number not in self.ignores:
                self.exit(128 + number)

    async def wait(self):
        return await asyncio.shield(self.code)

    async def exec(self, argv):
        self.runtime.checks.append(now())
        process = FakeProcess(self.runtime)
        if self.runtime.check_code is not None:
            process.exit(self.runtime.check_code, b"it says no")
        return process

    def termination_message(self):
        return self.message

    async def remove(self):
        self.removed = True


class FakeRuntime:
    def __init__(self):
        self.error, self.started, self.process = None, [], None
        self.check_code, self.checks = 0, []  # A command in the container exits with this code, or hangs if it is None.

    async def start(self, container, attempt, target):
        if self.error:
            raise self.error
        self.started.append((container, attempt, target))
        self.process = FakeProcess(self)
        return self.process


class Rig:
    """Stands in for the pod and its reporter."""

    ends_at = 0

    def __init__(self, folder):
        self.runtime, self.events, self.tasks, self.spawned = FakeRuntime(), [], TaskSet(), []
        network = types.SimpleNamespace(pod_ip="10.0.0.2", host_ip="10.9.9.9", env={})
        self.pod = PodDependencies(folder, self.runtime, network, self, {}, lambda: None, self.spawn)

    def spawn(self, work):
        self.spawned.append(self.tasks.spawn(work))
        return self.spawned[-1]

    def event(self, reason, message, container="", *, warning=False):
        self.events.append((reason, message))

    def said(self, reason):
        return [message for found, message in self.events if found == reason]

    async def start(self, name="main", restart="Always", **fields):
        self.plan = Plan("uid", "ns", "p", "p", (Container(name, "main", restart, "image", IMAGE, **fields),), grace=30)
        self.runner = ContainerRunner(name, self.pod)
        return await self.again(), self.runtime.process

    async def again(self):
        self.runner.start(self.plan)
        for _ in range(20):  # Let it get as far as it can while no time passes.
            await asyncio.sleep(0)
        return self.runner

    def next_start(self, at):
        return next_actions(self.plan, {"main": self.runner.observed}, at).start


@pytest.fixture
def run_simulated(tmp_path, monkeypatch):
    clock = types.SimpleNamespace(time=now, monotonic=now)
    monkeypatch.setattr(runner_module, "time", clock)
    monkeypatch.setattr(prober, "time", clock)

    async def run(test, arguments):
        rig = Rig(PodFolder(tmp_path))
        async with asyncio.timeout(10_000):  # A runner that hangs fails the test at once.
            await test(rig, **arguments)
        assert not [
            task.exception() for task in rig.spawned if task.done() and not task.cancelled() if task.exception()
        ]

    return lambda test, arguments: simulate(run(test, arguments))


def simulated(*cases):
    """Run a test on the simulated clock, once for each dictionary of arguments."""

    def decorate(test):
        @pytest.mark.parametrize("arguments", cases or [{}], ids=str)
        def wrapper(run_simulated, arguments):
            run_simulated(test, arguments)

        return wrapper

    return decorate


async def ended(runner):
    await runner.idle.wait()
    return runner.observed.run


@simulated({"code": 0, "reason": "Completed"}, {"code": 3, "reason": "Error"})
async def test_a_run_from_start_to_exit(rig, code, reason):
    runner, process = await rig.start()
    report = runner.report(None)
    assert (report.started, report.ready, report.run.finished_at) == (True, True, None)
    assert [reason for reason, _ in rig.events] == ["Created", "Started"]
    assert rig.pod.running["main"][0] is process
    await asyncio.sleep(5)
    process.exit(code)
    run = await ended(runner)
    assert (run.attempt, run.started_at, run.finished_at, run.exit_code, run.reason) == (0, 0, 5, code, reason)
    assert process.removed and not rig.pod.running and not runner.report(None).ready
    assert not runner.killed_from_outside


@simulated()
async def test_the_runtime_gets_the_addresses_and_the_restart_count(rig):
    await rig.start(
        argv=(f"-a={POD_IP}",), env={"H": HOST_IP}, mounts=(Mount("v", "/v", False, POD_IP),), first_attempt=4
    )
    [(spec, attempt, _)] = rig.runtime.started
    assert (spec.argv, spec.env, spec.mounts[0].sub_path) == (("-a=10.0.0.2",), {"H": "10.9.9.9"}, "10.0.0.2")
    assert attempt == 4


@simulated()
async def test_a_command_that_cannot_be_executed_counts_as_a_run(rig):
    rig.runtime.error = StartError("not found")
    runner, _ = await rig.start(restart="Never")
    run = await ended(runner)
    assert (run.exit_code, run.reason, run.message) == (128, "StartError", "not found")
    assert rig.events == [("Failed", "Error: not found")]
    assert rig.next_start(1000) is None


@simulated()
async def test_a_runtime_that_is_not_ready_is_tried_again_without_a_run(rig):
    rig.runtime.error = NotReadyError("FailedMount", "no volume")
    runner, _ = await rig.start(restart="Never")
    assert await ended(runner) is None and runner.problem.reason == "FailedMount"
    assert (rig.next_start(2), rig.next_start(3)) == (None, "main")
    rig.runtime.error = None
    await rig.again()
    assert runner.problem is None and runner.observed.run.attempt == 0


@simulated()
async def test_an_ephemeral_container_needs_its_target(rig):
    runner, _ = await rig.start("debug", target="main")
    assert runner.problem.reason == "CreateContainerError" and not rig.runtime.started
    _, main = await rig.start()
    await rig.start("debug", target="main")
    assert rig.runtime.started[-1][2] is main


@simulated()
async def test_a_container_has_not_started_until_its_hook_ends(rig):
    runner, _ = await rig.start(post_start=Handler("sleep", seconds=5))
    await asyncio.sleep(4)
    assert runner.report(None).in_hook and not runner.report(None).started
    await asyncio.sleep(2)
    assert runner.report(None).started and not runner.report(None).in_hook


@simulated()
async def test_a_failed_post_start_hook_stops_the_container(rig):
    rig.runtime.check_code = 1
    runner, process = await rig.start(post_start=CHECK)
    await ended(runner)
    assert process.signals == [(0, TERM)] and not runner.observed.has_started
    assert rig.said("FailedPostStartHook") == ["PostStartHook failed: it says no"]


@simulated(
    {"hook": None, "signals": [(0, TERM), (30, KILL)]},
    {"hook": 10, "signals": [(10, TERM), (30, KILL)]},
    {"hook": 29, "signals": [(29, TERM), (31, KILL)]},
    {"hook": 100, "signals": [(30, TERM), (32, KILL)]},
)
async def test_the_pre_stop_hook_and_the_signal_share_the_grace_period(rig, hook, signals):
    runner, process = await rig.start(pre_stop=hook and Handler("sleep", seconds=hook))
    process.ignores = [TERM]
    runner.stop(30, "Stopping")
    assert (await ended(runner)).exit_code == 137
    assert process.signals == signals and not runner.killed_from_outside


@simulated({"grace": 30, "failures": 1}, {"grace": 0, "failures": 0})
async def test_a_pre_stop_hook_that_fails_or_has_no_time_does_not_hold_up_the_signal(rig, grace, failures):
    rig.runtime.check_code = 1
    runner, process = await rig.start(pre_stop=CHECK)
    runner.stop(grace, "Stopping")
    await ended(runner)
    assert process.signals == [(0, TERM)]
    assert len(rig.runtime.checks) == len(rig.said("FailedPreStopHook")) == failures


@simulated({"grace": 100, "kill": 30}, {"grace": 5, "kill": 15}, {"grace": 0, "kill": 12})
async def test_a_second_stop_can_only_shorten_the_grace_period(rig, grace, kill):
    runner, process = await rig.start()
    process.ignores = [TERM]
    runner.stop(30, "first")
    await asyncio.sleep(10)
    runner.stop(grace, "second")
    await ended(runner)
    assert process.signals == [(0, TERM), (kill, KILL)] and rig.said("Killing") == ["first"]


@simulated()
async def test_a_sidecar_is_signalled_once_the_others_have_ended(rig):
    main, main_process = await rig.start()
    sidecar, process = await rig.start("sidecar")
    sidecar.stop(30, "Stopping", [main])
    await asyncio.sleep(7)
    assert not process.signals
    main_process.exit(0)
    await ended(sidecar)
    assert process.signals == [(7, TERM)]


@simulated(
    *({"name": name, "number": signal.SIGQUIT} for name in ("SIGQUIT", "quit", "3")),
    {"name": "SIGRTMIN+3", "number": signal.SIGRTMIN + 3},
    *({"name": name, "number": TERM} for name in ("nonsense", "0", "999")),
)
async def test_the_stop_signal(rig, name, number):
    runner, process = await rig.start(stop_signal=name)
    runner.stop(30, "Stopping")
    await ended(runner)
    assert process.signals == [(0, number)]


@simulated({"kind": "liveness"}, {"kind": "startup"})
async def test_failed_probes_stop_the_container_and_it_restarts_whatever_its_code(rig, kind):
    rig.runtime.check_code = 1
    runner, process = await rig.start(restart="OnFailure", **{kind: Probe(CHECK, period=10, failure_threshold=3)})
    process.ignores = [TERM]
    await asyncio.sleep(31)
    assert rig.runtime.checks == [10, 20, 30] and process.signals == [(30, TERM)]
    assert rig.said("Unhealthy") == [f"{kind.title()} probe failed: it says no"] * 3
    assert rig.said("Killing") == [f"Container main failed {kind} probe, will be restarted"]
    process.exit(0)
    await ended(runner)
    assert rig.next_start(now()) == "main"


@simulated()
async def test_a_probe_that_hangs_fails_and_has_its_own_grace_period(rig):
    rig.runtime.check_code = None
    runner, process = await rig.start(liveness=Probe(CHECK, period=10, timeout=2, failure_threshold=1, grace=5))
    process.ignores = [TERM]
    await ended(runner)
    assert process.signals == [(12, TERM), (17, KILL)]
    assert rig.said("Unhealthy") == ["Liveness probe failed: timed out after 2s"]


@simulated()
async def test_readiness_follows_its_probe_and_stops_nothing(rig):
    runner, process = await rig.start(readiness=Probe(CHECK, period=10, failure_threshold=2))
    assert runner.report(None).started and not runner.report(None).ready
    seen = []
    for code in (0, 1, 1, 0):
        rig.runtime.check_code = code
        await asyncio.sleep(10)
        seen.append(runner.report(None).ready)
    assert seen == [True, True, False, True] and not process.signals


@simulated()
async def test_the_back_off_doubles_until_a_long_run_clears_it(rig):
    runner, _ = await rig.start()
    waits = []
    for attempt, length in enumerate([1] * 8 + [600, 1]):
        await asyncio.sleep(length)
        rig.runtime.process.exit(1)
        run = await ended(runner)
        waits.append(runner.backoff)
        due = run.finished_at + runner.backoff
        assert run.attempt == attempt and (rig.next_start(due - 0.5), rig.next_start(due)) == (None, "main")
        await asyncio.sleep(runner.backoff)
        assert (await rig.again()).report(None).previous == run
    assert waits == [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]


@simulated()
async def test_a_replaced_container_restarts_at_once_whatever_its_policy(rig):
    runner, _ = await rig.start(restart="Never")
    runner.replace(30)
    await ended(runner)
    assert runner.backoff is None and rig.next_start(now()) == "main"


@simulated({"out_of_memory": True, "reason": "OOMKilled"}, {"out_of_memory": False, "reason": "Error"})
async def test_a_kill_that_the_runner_did_not_ask_for(rig, out_of_memory, reason):
    runner, process = await rig.start()
    process.out_of_memory = out_of_memory
    process.exit(137)
    assert (await ended(runner)).reason == reason and runner.killed_from_outside != out_of_memory


@simulated(
    {"written": "why", "from_logs": True, "code": 1, "message": "why"},
    {"written": "", "from_logs": True, "code": 1, "message": "last words\n"},
    {"written": "", "from_logs": True, "code": 0, "message": ""},
    {"written": "", "from_logs": False, "code": 1, "message": ""},
)
async def test_the_termination_message(rig, written, from_logs, code, message):
    runner, process = await rig.start(message_from_logs=from_logs)
    process.message = written
    process.exit(code, b"last words\n")
    assert (await ended(runner)).message == message


@simulated()
async def test_a_long_termination_message_keeps_its_end(rig):
    runner, process = await rig.start()
    process.message = "a" * 5000 + "end"
    process.exit(1)
    assert (await ended(runner)).message == "a" * 4093 + "end"


@simulated()
async def test_a_start_that_finds_no_free_task_is_not_a_run(rig):
    rig.runtime.error = StartError("clone: Resource temporarily unavailable")
    runner, _ = await rig.start(restart="Never")
    assert await ended(runner) is None and runner.problem.reason == "CreateContainerError"
    assert rig.next_start(3) == "main"


@simulated()
async def test_probes_that_fail_in_a_shortage_of_tasks_count_only_if_it_lasts(rig):
    rig.runtime.check_code = 2
    with mock.patch.object(prober, "short_of_tasks", return_value=True):
        runner, process = await rig.start(liveness=Probe(CHECK, period=10, failure_threshold=1))
        await ended(runner)
    assert process.signals == [(10 + prober.SHORTAGE_EXCUSES, TERM)]


@simulated()
async def test_a_hook_waits_for_a_free_task_and_a_probe_that_cannot_start_is_no_verdict(rig):
    with mock.patch.object(FakeProcess, "exec", side_effect=OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))):
        runner, process = await rig.start(post_start=CHECK, liveness=Probe(CHECK, failure_threshold=1))
        await asyncio.sleep(20)
        assert runner.report(None).in_hook
    await asyncio.sleep(1)
    with mock.patch.object(FakeProcess, "exec", side_effect=OSError(errno.ENOSPC, "full")):
        await asyncio.sleep(1000)
    assert runner.report(None).ready and not process.signals

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.core.lifecycle.actions import Observed, Tally, count, must_end_first, next_actions, next_backoff
from hpk.model.cause import Cause
from hpk.model.plan import Handler, Probe
from hpk.model.report import Run
from tests.unit.pods import bare_plan

RUN = Run(0, "image", "id", 0)
RUNNING = Observed(RUN, has_started=True)


def exited(code, **fields):
    return Observed(dataclasses.replace(RUN, finished_at=1, exit_code=code), **fields)


@pytest.mark.parametrize(
    ("policy", "code", "restarts"),
    [("Always", 0, True), ("OnFailure", 0, False), ("OnFailure", 1, True), ("Never", 1, False)],
)
def test_restart_policies(policy, code, restarts):
    actions = next_actions(bare_plan(("a", "main", policy)), {"a": exited(code)}, 5)
    assert (actions.start, actions.complete) == (("a", False) if restarts else (None, True))


def test_a_container_in_back_off_or_blocked_does_not_hold_up_the_next():
    plan = bare_plan(("a", "main", "Always"), ("b", "main", "Always"), ("c", "main", "Always"))
    blocked = dataclasses.replace(plan.containers[1], blocked=Cause("ErrImagePull"))
    plan = dataclasses.replace(plan, containers=(plan.containers[0], blocked, plan.containers[2]))
    actions = next_actions(plan, {"a": exited(1, not_before=11), "b": Observed(), "c": Observed()}, 5)
    assert (actions.start, actions.due, actions.wake_at) == ("c", ("a", "b", "c"), 11)


def test_a_new_image_restarts_a_container_whatever_its_policy():
    plan = bare_plan(("a", "main", "Never"))
    assert next_actions(plan, {"a": Observed(dataclasses.replace(RUN, image_name="old"))}, 5).replace == ("a",)
    assert next_actions(plan, {"a": exited(137, replaced=True)}, 5).start == "a"


def test_an_ephemeral_container_can_debug_a_pod_stuck_in_its_init_container():
    plan = bare_plan(("i", "init", "Never"), ("a", "main", "Never"), ("e", "ephemeral", "Never"))
    assert next_actions(plan, {"i": RUNNING, "a": Observed(), "e": Observed()}, 5).start == "e"


def test_sidecars_stop_last_and_in_reverse():
    plan = bare_plan(("s1", "sidecar", "Always"), ("s2", "sidecar", "Always"), ("a", "main", "Never"))
    assert [must_end_first(plan, name) for name in ("s1", "s2", "a")] == [["s2", "a"], ["a"], []]


def test_back_off_doubles_to_five_minutes_and_a_long_run_clears_it():
    waits, wait = [], None
    for _ in range(8):
        waits.append(wait := next_backoff(wait, 1))
    assert waits == [0, 10, 20, 40, 80, 160, 300, 300]
    assert next_backoff(300, 600) == 0


@given(
    st.lists(st.sampled_from(["init", "sidecar"]), max_size=3),
    st.integers(1, 3),
    st.sampled_from(["Never", "OnFailure"]),
    st.randoms(use_true_random=False),
)
def test_any_history_keeps_the_order_and_the_policy(first, mains, policy, random):
    roles = [*first, *["main"] * mains]
    plan = bare_plan(*((str(n), role, "Always" if role == "sidecar" else policy) for n, role in enumerate(roles)))
    states = {each.name: Observed() for each in plan.containers}
    for _ in range(60):
        actions = next_actions(plan, states, 5)
        running = [name for name, state in states.items() if state.running]
        if actions.complete:
            assert all(roles[int(name)] == "sidecar" for name in running)
            return
        assert actions.start or running, "the pod is stuck"
        if name := actions.start:
            before = [(role, states[str(n)]) for n, role in enumerate(roles[: int(name)])]
            assert all(state.succeeded for role, state in before if role == "init")
            assert all(state.has_started for role, state in before if role == "sidecar")
            if states[name].run and roles[int(name)] != "sidecar":
                assert policy == "OnFailure" and states[name].run.exit_code
            states[name] = dataclasses.replace(states[name], run=RUN)
        elif not states[name := random.choice(running)].has_started:
            states[name] = RUNNING
        else:
            states[name] = exited(random.choice([0, 0, 1]), has_started=True)


@given(st.lists(st.booleans(), max_size=12), st.integers(1, 3), st.integers(1, 3))
def test_a_verdict_is_the_newest_streak_that_reached_its_threshold(results, successes, failures):
    probe, tally = Probe(Handler("tcp"), success_threshold=successes, failure_threshold=failures), Tally(None)
    for passed in results:
        tally = count(tally, probe, passed)
    text = "".join("+" if passed else "-" for passed in results)
    good, bad = text.rfind("+" * successes), text.rfind("-" * failures)
    assert tally.verdict == (None if good == bad else good > bad)


@pytest.mark.parametrize(("policy", "start"), [("OnFailure", "a"), ("Never", None)])
def test_a_failed_probe_is_a_failure_whatever_the_exit_code(policy, start):
    assert next_actions(bare_plan(("a", "main", policy)), {"a": exited(0, unhealthy=True)}, 5).start == start

import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.core.status.outcome import VERDICT_WAIT, Evidence, Outcome, outcome_of
from hpk.core.status.pod import StatusFacts, pod_status
from hpk.model.cause import Cause
from hpk.model.job import Job
from hpk.model.plan import Stop
from hpk.model.report import TERMINATED, ContainerReport, Report, Run
from tests.unit.pods import container, pod

RUN = Run(0, "image", "id", 100)
DONE = dataclasses.replace(RUN, finished_at=101, reason="Completed")
LIVE = Report(1, "7", "n1", 100, pod_ip="10.0.0.1", initialized=True)
FINISHED = dataclasses.replace(LIVE, finished=True, containers=(ContainerReport("main", DONE),))
SIGNALLED = dataclasses.replace(FINISHED, failure=Cause(TERMINATED))
DOUBTFUL = dataclasses.replace(FINISHED, doubtful=True)
QUEUED, RUNNING, ENDED = Job("queued", "7"), Job("running", "7", node="n1"), Job("ended", "7", node="n1")
CANCELLED = dataclasses.replace(ENDED, cause=Cause("Cancelled"))
OVER_MEMORY = dataclasses.replace(ENDED, cause=Cause("OutOfMemory"))


def status_of(manifest, *containers, now=200, **facts):
    report = dataclasses.replace(LIVE, containers=containers) if containers else None
    return pod_status(manifest, StatusFacts("192.0.2.1", report, **facts), now)


def conditions(status):
    return {each["type"]: (each["status"], each.get("reason")) for each in status["conditions"]}


@pytest.mark.parametrize(
    ("evidence", "expected"),
    [
        (Evidence(RUNNING, FINISHED), ""),
        (Evidence(CANCELLED, FINISHED), "Cancelled"),
        (Evidence(OVER_MEMORY, FINISHED), ""),
        (Evidence(OVER_MEMORY, DOUBTFUL), "OutOfMemory"),
        (Evidence(OVER_MEMORY, SIGNALLED), "OutOfMemory"),
        (Evidence(OVER_MEMORY, LIVE, since_ended=5), "OutOfMemory"),
        (Evidence(RUNNING, SIGNALLED), None),
        (Evidence(CANCELLED, SIGNALLED), "Cancelled"),
        (Evidence(RUNNING, SIGNALLED, since_finished=VERDICT_WAIT), TERMINATED),
        (Evidence(ENDED, SIGNALLED, Stop(5)), TERMINATED),
        (Evidence(RUNNING, DOUBTFUL), None),
        (Evidence(ENDED, DOUBTFUL), ""),
        (Evidence(RUNNING, DOUBTFUL, since_finished=VERDICT_WAIT), ""),
        (Evidence(ENDED, LIVE, exit_status=137), "AgentLost"),
        (Evidence(ENDED, LIVE, exit_status=0, since_ended=59), None),
        (Evidence(ENDED, LIVE, since_ended=59), None),
        (Evidence(ENDED, LIVE, since_ended=60), "AgentLost"),
        (Evidence(CANCELLED, LIVE, since_ended=5), "Cancelled"),
        (Evidence(Job("refused", cause=Cause("SlurmRefused"))), "SlurmRefused"),
        (Evidence(None, stop=Stop(5)), ""),
        (Evidence(QUEUED, stop=Stop(5)), ""),
        (Evidence(QUEUED, stop=Stop(5), locked=True), None),
        (Evidence(QUEUED, stop=Stop(5), stop_stored=False), None),
        (Evidence(RUNNING, LIVE, Stop(5)), None),
    ],
)
def test_outcomes(evidence, expected):
    outcome = outcome_of(evidence)
    assert (outcome and (outcome.failure.reason if outcome.failure else "")) == expected


@given(
    st.builds(
        Evidence,
        job=st.sampled_from([None, QUEUED, RUNNING, ENDED, CANCELLED]),
        report=st.sampled_from([None, LIVE, FINISHED, SIGNALLED, DOUBTFUL]),
        exit_status=st.sampled_from([None, 0, 137]),
        since_finished=st.sampled_from([0, 1000]),
        since_ended=st.sampled_from([0, 1000]),
    )
)
def test_a_pod_succeeds_only_on_a_clean_report_and_no_verdict(evidence):
    outcome = outcome_of(evidence)
    if outcome and pod_status(pod(), StatusFacts("", evidence.report, outcome=outcome), 0)["phase"] == "Succeeded":
        assert evidence.report in (FINISHED, DOUBTFUL)
        assert evidence.job != CANCELLED


def test_a_queued_pod_shows_slurms_reason_until_it_runs():
    status = status_of(pod(), waiting=Cause("SlurmPending", "Priority"))
    assert (status["phase"], status["reason"], status["message"]) == ("Pending", "SlurmPending", "Priority")
    assert status["containerStatuses"][0]["state"] == {"waiting": {"reason": "Queued", "message": "Priority"}}
    assert "message" not in status_of(pod(status=status), ContainerReport("main", RUN))


def test_an_unchanged_pod_has_an_unchanged_status_and_keeps_what_others_own():
    theirs = {"qosClass": "BestEffort", "conditions": [{"type": "example.com/gate", "status": "True"}]}
    manifest = pod(status=theirs, readinessGates=[{"conditionType": "example.com/gate"}])
    first = status_of(manifest, main := ContainerReport("main", RUN, started=True, ready=True))
    assert status_of(manifest | {"status": first}, main, now=300) == first
    assert first["qosClass"] == "BestEffort"
    assert conditions(first)["Ready"] == conditions(first)["example.com/gate"] == ("True", None)


def test_slurms_verdict_fails_a_pod_whose_container_exited_with_zero():
    status = status_of(pod(), ContainerReport("main", DONE), outcome=Outcome(Cause("Preempted", "by job 8")))
    assert (status["phase"], status["reason"]) == ("Failed", "Preempted")
    assert conditions(status)["DisruptionTarget"] == ("True", "PreemptionByScheduler")


@pytest.mark.parametrize(
    ("reason", "shown"),
    [("NodeFailure", "NodeFailure"), ("DeadlineExceeded", "ContainerStatusUnknown"), ("OutOfMemory", "OOMKilled")],
)
def test_no_container_runs_in_a_pod_that_is_over(reason, shown):
    status = status_of(pod(), ContainerReport("main", RUN, started=True, ready=True), outcome=Outcome(Cause(reason)))
    (entry,) = status["containerStatuses"]
    assert (entry["state"]["terminated"]["exitCode"], entry["state"]["terminated"]["reason"]) == (137, shown)
    assert not entry["ready"]


def test_a_lost_report_does_not_undo_what_the_api_was_told():
    manifest = pod(container("a"), container("b"))
    manifest["status"] = status_of(manifest, ContainerReport("a", DONE), ContainerReport("b", RUN))
    again = status_of(manifest)
    assert (again["phase"], again["containerStatuses"]) == ("Running", manifest["status"]["containerStatuses"])


def test_a_pod_that_will_resume_is_pending_and_remembers_its_last_run():
    manifest = pod(restartPolicy="Always")
    manifest["status"] = status_of(
        manifest, ContainerReport("main", dataclasses.replace(DONE, attempt=2)), resumes=True
    )
    for status in (manifest["status"], status_of(manifest)):
        (entry,) = status["containerStatuses"]
        assert (status["phase"], entry["restartCount"], list(entry["state"])) == ("Pending", 2, ["waiting"])
        assert entry["lastState"]["terminated"]["reason"] == "Completed"
        assert "podIP" not in status


def test_init_containers_keep_their_order_and_the_others_are_sorted_by_name():
    status = status_of(pod(container("d"), container("c"), initContainers=[container("b"), container("a")]))
    assert [entry["name"] for entry in status["initContainerStatuses"] + status["containerStatuses"]] == list("bacd")


def test_only_a_container_whose_turn_has_come_shows_why_it_is_blocked():
    blocked = dict.fromkeys(("first", "main"), Cause("ErrImagePull"))
    status = status_of(pod(initContainers=[container("first")]), blocked=blocked)
    entries = status["initContainerStatuses"] + status["containerStatuses"]
    assert [entry["state"]["waiting"]["reason"] for entry in entries] == ["ErrImagePull", "PodInitializing"]


def test_a_pod_is_pending_until_its_post_start_hook_has_ended():
    status = status_of(pod(), ContainerReport("main", RUN, in_hook=True))
    assert (status["phase"], list(status["containerStatuses"][0]["state"])) == ("Pending", ["waiting"])


def test_a_late_first_status_still_starts_the_pod_before_its_containers():
    assert status_of(pod(), seen_at=60)["startTime"] == "1970-01-01T00:01:00Z"
    assert status_of(pod(), ContainerReport("main", RUN))["startTime"] == "1970-01-01T00:01:40Z"


def column(status):
    """The STATUS column of `kubectl get pods`, for a pod without sidecars."""
    for place, entry in enumerate(inits := status.get("initContainerStatuses", ())):
        (state,) = entry["state"].values()
        if state.get("exitCode") != 0:
            reason = state.get("reason", "PodInitializing")
            return f"Init:{place}/{len(inits)}" if reason == "PodInitializing" else f"Init:{reason}"
    states = [state for entry in status["containerStatuses"] for state in entry["state"].values()]
    return next((state["reason"] for state in states if "reason" in state), status.get("reason", status["phase"]))


@pytest.mark.parametrize("inits", [[], [container("first")]])
@pytest.mark.parametrize(
    ("facts", "shown"),
    [
        ({"queued": True}, "Queued"),
        ({"waiting": Cause("PoolFull")}, "Queued"),
        ({"waiting": Cause("SubmitLimit"), "queued": True}, "SubmitLimit"),
        ({"waiting": Cause("InvalidFlags")}, "InvalidFlags"),
        ({"outcome": Outcome(Cause("InvalidFlags"))}, "InvalidFlags"),
        ({"outcome": Outcome(Cause("SlurmRefused"))}, "SlurmRefused"),
    ],
)
def test_kubectl_shows_why_a_pod_has_not_run(inits, facts, shown):
    manifest = pod(initContainers=inits)
    manifest["status"] = status_of(manifest, **facts)
    assert column(manifest["status"]) == column(status_of(manifest, **facts)) == shown


def test_a_pod_that_waits_for_a_secret_reads_as_on_a_kubelet():
    waiting = Cause("", 'secret "x" not found')
    assert column(status_of(pod(), waiting=waiting)) == "ContainerCreating"
    assert column(status_of(pod(initContainers=[container("first")]), waiting=waiting)) == "Init:0/1"


@pytest.mark.parametrize(
    ("run", "reason", "shown"),
    [
        ({"stopped": True}, "TimeLimit", "TimeLimit"),
        ({"exit_code": 143, "reason": "Error"}, "Cancelled", "Cancelled"),
        ({"exit_code": 137, "reason": "OOMKilled"}, "TimeLimit", "OOMKilled"),
        ({"exit_code": 137, "reason": "Error", "stopped": True}, "DeadlineExceeded", "Error"),
        ({}, "TimeLimit", "Completed"),
    ],
)
def test_a_container_that_was_cut_short_bears_the_pods_reason_and_its_own_code(run, reason, shown):
    report = ContainerReport("main", dataclasses.replace(DONE, **run))
    status = status_of(pod(), report, outcome=Outcome(Cause(reason)))
    assert (column(status), status["phase"]) == (shown, "Failed")
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == run.get("exit_code", 0)

"""The pure rules for continuing and letting go."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.core import terms, turns
from hpk.core.facts import PodFacts
from hpk.core.lifecycle.actions import Observed
from hpk.core.lifecycle.release import is_busy, last_work
from hpk.core.podspec.pod import barred_as_root
from hpk.core.request.time_limits import ANY_NUMBER, most_jobs, with_job_deadline
from hpk.core.status.pod import StatusFacts, pod_status
from hpk.core.terms import History, OtherTerm
from hpk.model.cause import Cause, RefusedError
from hpk.model.job import Job
from hpk.model.report import ContainerReport, Report, Run
from tests.unit.pods import bare_plan, container, plan_of, pod


def ran(name, seconds=None, code=0, attempt=0):
    return ContainerReport(name, Run(attempt, "image", "id", 100, seconds and 100 + seconds, code, "Completed"))


@pytest.mark.parametrize(
    "kind, text, jobs",
    [
        *((kind, "", ANY_NUMBER) for kind in ("ReplicaSet", "StatefulSet", "DaemonSet")),
        *(("Job", text, ANY_NUMBER) for text in ("true", "\ufeffTrue\r\n", " YES ", "'on'")),
        *(("ReplicaSet", text, 1) for text in ("false", "No", "0", "1")),
        ("Job", "", 1),
        ("Job", '"12"', 12),
    ],
)
def test_who_continues(kind, text, jobs):
    assert most_jobs(pod(metadata={"ownerReferences": [{"kind": kind, "controller": True}]}), text) == jobs


@given(st.sampled_from(["-1", "2.5", "always", "\u0663", "9" * 5000]) | st.text(max_size=8))
def test_any_annotation_gives_a_number_or_is_refused_by_name(text):
    try:
        assert most_jobs(pod(), text) >= 1
    except RefusedError as error:
        assert "slurm-job.hpk.io/continue" in str(error) and len(str(error)) < 400


@pytest.mark.parametrize("own, of_job, counts", [(None, 600, 600), (60, 600, 60), (900, 600, 600), (60, None, 60)])
def test_the_earlier_deadline_counts(own, of_job, counts):
    sized = with_job_deadline(pod(activeDeadlineSeconds=own), {"spec": {"activeDeadlineSeconds": of_job}})
    assert sized["spec"]["activeDeadlineSeconds"] == counts


@given(st.integers(60, 10**6), st.integers(0, 10**5), st.integers(0, 10**6), st.booleans())
def test_a_successor_is_queued_before_the_limit_and_leaves_the_pod_time_to_run(limit, grace, lead, service):
    times = terms.schedule(0, limit, grace, lead, service=service)
    assert limit / 4 <= times.queue_at <= times.last_call < limit


def test_the_back_off_grows_to_an_hour_and_ends_with_a_job_that_worked():
    report = Report(1, "7", "n1", 0, stuck=Cause("FailedMount", "no such path"))
    pauses = [terms.released(History(), earlier, report, 300, "", 300).retry_at - 300 for earlier in (0, 1, 3, 4, 5000)]
    assert pauses == [300, 600, 2400, 3600, 3600]
    assert terms.released(History(), 9, report, 300, "", 5000).releases == 1


def test_only_long_or_last_runs_of_containers_that_serve_no_other_are_work():
    plan = replace(bare_plan(("side", "sidecar", "Always"), ("main", "main", "Always")), release_after=300)

    def observed(main):
        return {"side": Observed(ran("side").run), "main": Observed(main.run)}

    assert is_busy(plan, observed(ran("main"))) and not is_busy(plan, observed(ran("main", 1)))
    assert last_work(plan, observed(ran("main", 59)), due=["main"]) == 0
    assert last_work(plan, observed(ran("main", 60)), due=["main"]) == 160
    assert last_work(plan, observed(ran("main", 1)), due=[]) == 101


def test_what_has_ended_for_good_stays_so_in_the_next_term():
    manifest = pod(container("done"), container("main"), initContainers=[container("init")])

    def states(*containers, **facts):
        report = Report(1, "7", "n1", 0, initialized=True, containers=containers)
        status = manifest["status"] = pod_status(manifest, StatusFacts("host", report, **facts), 200)
        entries = (*status["initContainerStatuses"], *status["containerStatuses"])
        return status["phase"], [next(iter(each["state"])) for each in entries]

    assert states(ran("init", 1), ran("done", 2), ran("main")) == ("Running", ["terminated", "terminated", "running"])
    last = ran("init", 1), ran("done", 2), ran("main", 9)
    between = "Running", ["terminated", "terminated", "waiting"]
    assert states(*last, leaving=Cause("Continuing")) == between
    assert states(*last, leaving=Cause("Continuing"), resumes=True) == between
    history = terms.carried(History(), 1, manifest, Report(1, "7", "n1", 50, containers=last), 200)
    plan = terms.in_term(plan_of(manifest), history)
    assert [(each.name, each.first_attempt) for each in plan.containers] == [("init", 1), ("main", 1)]
    assert (plan.term, plan.active_before) == (1, 150)
    assert states(ran("init", attempt=1)) == between


def test_a_gang_stops_only_when_all_its_successors_stand_by():
    plan = replace(bare_plan(("main", "main", "Never")), gang="gang.a", most_jobs=ANY_NUMBER)
    members = [PodFacts(pod(), job=Job("running", f"7.{step}"), plan=plan) for step in range(2)]
    later = PodFacts(pod(), job=Job("running", "8.0"), plan=plan)
    assert turns.gang_of(members[0], [*members, later]) == members
    for member in members:
        assert not turns.gang_may_stop(members)
        member.handover.successor = OtherTerm(1, Job("running", "8.1"), locked_at=1)
    assert turns.gang_may_stop(members)


def test_a_later_container_that_must_not_run_as_root_bars_the_pod():
    user = {"securityContext": {"runAsUser": 1}}
    spec = {"initContainers": [container("init", **user)], "securityContext": {"runAsNonRoot": True}}
    assert "main: container has runAsNonRoot" in barred_as_root(plan_of(pod(container(), **spec))).message
    assert not barred_as_root(plan_of(pod(container(), container("other", **user), **spec)))

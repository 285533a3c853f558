import copy
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.config.settings import PodSettings
from hpk.core import sync
from hpk.core.facts import BeginStop, Do, FolderSnapshot, Planned, PodFacts, Sleep
from hpk.core.request.job import JobRequest
from hpk.core.status.outcome import Outcome
from hpk.model.cause import BRISK_WAIT, Cause
from hpk.model.job import Job
from hpk.model.plan import Plan, Stop
from hpk.model.report import SHUTDOWN, Report
from tests.unit.pods import pod

NOW = 1000.0
PLAN = Plan("uid", "ns", "p", "p", (), revision=7)
READY = Planned(JobRequest("p"), lambda: PLAN, ready=True)
REPORT, LAST_REPORT = Report(1, "1", "n1", 0), Report(2, "1", "n1", 0, finished=True)
DELETED = pod(metadata={"deletionTimestamp": "now", "deletionGracePeriodSeconds": 30})
RUNNING = {"job": Job("running", "1"), "report": REPORT, "plan": PLAN}
STOPPING = {"pod": DELETED, "stop": Stop(30), "cancel_at": NOW + 50}
UNREACHABLE = FolderSnapshot(locked=True, unreachable=True)
OVER = {"job": Job("ended", "1"), "report": LAST_REPORT, "outcome": Outcome()}


def at_rest(**fields):
    """Facts in which all is done that the given ones do not call for."""
    facts = PodFacts(**{"pod": pod(), "plan_at": math.inf, "read_at": NOW, "published": True} | fields)
    facts.since = dict.fromkeys(sync.milestones(facts), NOW)
    return facts


def decide(facts, now=NOW):
    return sync.next_action(facts, PodSettings(), now)


@pytest.mark.parametrize(
    ("fields", "action"),
    [
        ({"plan_at": 0}, Do.PLAN),
        ({"planned": READY}, Do.ENSURE_JOB),
        ({"planned": Planned(READY.request, READY.make_plan)}, Sleep(math.inf)),
        ({"planned": READY, "folder": FolderSnapshot(locked=True)}, Outcome(sync.LOST)),
        ({"planned": READY, "folder": UNREACHABLE}, Do.ENSURE_JOB),
        (
            {"job": Job("refused", "1", cause=Cause("SlurmRefused")), "folder": UNREACHABLE},
            Outcome(Cause("SlurmRefused")),
        ),
        ({"job": Job("ended", "1", cause=Cause("Cancelled")), "folder": UNREACHABLE}, Sleep(NOW + sync.POLL_ENDED)),
        ({"planned": READY, "shutdown_grace": 5}, Sleep(math.inf)),
        ({"job": Job("held"), "published": False}, Sleep(NOW + sync.QUIET_STARTING)),
        ({"job": Job("held", cause=BRISK_WAIT), "seen_at": NOW, "published": False}, Sleep(NOW + sync.QUIET_BRISK)),
        ({"job": Job("queued", "1"), "published": False}, Do.PUBLISH),
        (RUNNING | {"linked": True}, Sleep(NOW + sync.POLL_LINKED)),
        (RUNNING | {"read_at": NOW - sync.POLL_UNLINKED}, Do.READ_FOLDER),
        (RUNNING | {"stored": False}, Do.STORE_PLAN),
        (RUNNING | {"report": LAST_REPORT, "read_at": 0}, Outcome()),
        (RUNNING | {"pod": DELETED}, BeginStop(Stop(30), NOW + 30 + sync.KILL_MARGIN)),
        (RUNNING | STOPPING, Do.INTERRUPT),
        (RUNNING | STOPPING | {"linked": True}, Sleep(NOW + 50)),
        (RUNNING | STOPPING | {"cancel_at": NOW}, Do.CANCEL_JOB),
        (RUNNING | STOPPING | {"stored": False, "store_at": NOW + 2}, Do.CANCEL_JOB),
        (STOPPING | {"job": Job("queued", "1"), "plan": PLAN}, Do.CANCEL_JOB),
        (OVER | {"job": Job("running", "1")}, Sleep(NOW + sync.LINGER)),
        (OVER | {"pod": DELETED}, Do.DELETE_POD),
        (OVER | {"pod": pod(status={"phase": "Succeeded"})}, Do.TIDY),
        (OVER | {"pod": pod(restartPolicy="Always"), "outcome": Outcome(Cause(SHUTDOWN))}, Do.RESUME),
        (OVER | {"gone": True}, Sleep(NOW + sync.LAST_READERS)),
        (OVER | {"gone": True, "log_readers": 1}, Sleep(NOW + PodSettings().file_lag)),
        (OVER | {"gone": True, "report": None}, Do.FORGET),
    ],
)
def test_the_next_action(fields, action):
    assert decide(at_rest(**fields)) == action


any_facts = st.builds(
    at_rest,
    pod=st.sampled_from([None, pod(), DELETED, pod(restartPolicy="Always"), pod(status={"phase": "Failed"})]),
    gone=st.booleans(),
    shutdown_grace=st.sampled_from([None, 5]),
    job=st.none() | st.builds(Job, st.sampled_from(["held", "queued", "running", "ended", "refused"]), st.just("1")),
    linked=st.booleans(),
    report=st.sampled_from([None, REPORT, LAST_REPORT]),
    planned=st.sampled_from([Planned(), READY, Planned(refusal=Cause("Unsupported"))]),
    plan=st.sampled_from([None, PLAN]),
    folder=st.builds(FolderSnapshot, locked=st.booleans(), unreachable=st.booleans()),
    stop=st.sampled_from([None, Stop(0), Stop(30)]),
    outcome=st.sampled_from([None, Outcome(), Outcome(Cause(SHUTDOWN))]),
    published=st.booleans(),
)


@given(st.lists(st.tuples(any_facts, st.sampled_from([NOW, NOW + 0.5, NOW + 1e6])), min_size=20, max_size=20))
def test_no_facts_lead_to_an_unsafe_action(cases):
    for facts, now in cases:
        before = copy.deepcopy(facts)
        action = decide(facts, now)
        assert facts == before
        if isinstance(action, Sleep):
            assert action.until > now
        if isinstance(action, BeginStop) and facts.stop:
            assert action.stop.grace <= facts.stop.grace
        if action in (Do.PLAN, Do.ENSURE_JOB):
            assert not (facts.deleted or facts.stop or facts.outcome or facts.final)
        if action is Do.CANCEL_JOB:
            assert facts.stop or facts.outcome
        if action in (Do.TIDY, Do.REMOVE_FOLDER, Do.RESUME, Do.FORGET):
            assert facts.outcome and not facts.has_job

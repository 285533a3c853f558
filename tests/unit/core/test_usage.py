"""The usage journal, its sums and its advice."""

import time
from dataclasses import replace
from datetime import datetime
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.commands.timeline import timeline
from hpk.commands.usage import parse_since, report_of
from hpk.core.usage import journal as journals
from hpk.core.usage.advice import advice_for
from hpk.core.usage.journal import DAY, Journal, Line, Stay, Total
from hpk.core.usage.summary import summarize
from hpk.kubelet.accounts import workload_of
from hpk.state.journal import JournalWriter, read_journal
from hpk.state.layout import ClusterFolder

GI = 1 << 30


def stay(uid="a", started=1000, seconds=3600, **fields):
    whole = Stay(uid, "ns", f"pod-{uid}", "Job/j", started - 10, started, started + seconds, True, 2)
    return replace(whole, **fields)


def journal_of(*stays):
    journal = Journal()
    for each in stays:
        journal.add(Line(total=each) if isinstance(each, Total) else Line(stay=each))
    return journal


def summary_of(journal, since=0, total=None, is_running=False):
    return summarize(journal, total or Total(1e10, 0, 0), since, is_running=is_running)


def test_hours_waits_and_use_add_up_by_namespace_workload_and_pod():
    first, second = stay(gpus=1, cpu_seconds=1800), stay(started=5000, job="8")
    journal = journal_of(first, second, stay("b", namespace="other", cpus=0.5))
    report = report_of(summary_of(journal, total=Total(9000, 5 * 3600, 3600)), 0)
    assert (report["core_hours"], report["gpu_hours"], report["unbooked"]["core_hours"]) == (5, 1, 0.5)
    assert [(each["namespace"], each["pods"], each["core_hours"]) for each in report["workloads"]] == [
        ("ns", 1, 4),
        ("other", 1, 0.5),
    ]
    assert (report["pods"][0]["queue_seconds"], report["pods"][0]["cpu_use"]) == (10 + 400, 0.25)


def test_since_counts_only_the_later_part_of_a_stay_and_of_the_total():
    journal = journal_of(stay(), stay("old", seconds=10), Total(1000, 0, 0), Total(4600, 3 * 3600, 0))
    report = report_of(summary_of(journal, since=2800, total=Total(9000, 3 * 3600, 0)), 2800)
    assert [(pod["uid"], pod["core_hours"], pod["queue_seconds"]) for pod in report["pods"]] == [("a", 1, 0)]
    assert report["unbooked"]["core_hours"] == 0.5


@pytest.mark.parametrize(("now", "is_running", "seconds"), [(1200, True, 200), (1200, False, 100), (9000, True, 100)])
def test_a_pod_counts_as_running_only_while_the_kubelet_keeps_seeing_it(now, is_running, seconds):
    journal = journal_of(stay(seconds=100, over=False))
    assert summary_of(journal, total=Total(now, 0, 0), is_running=is_running).all.core_seconds == 2 * seconds


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 2 * DAY), st.booleans()), max_size=40))
def test_folding_and_repeated_entries_change_no_sum(history):
    plain, folded, clock = Journal(), Journal(), 1000
    with pytest.MonkeyPatch.context() as patch:
        for name, most in (("MOST_STAYS", 2), ("MOST_DAYS", 2)):
            patch.setattr(journals, name, most)
        for pod, seconds, restart in history:
            new = stay(f"{pod}", clock + 5, seconds, created=1000, workload=f"Job/{pod}")
            clock = new.until
            for journal in (plain, folded):
                journal.add(Line(stay=replace(new, until=new.started, over=False)))
                journal.add(Line(stay=new))
            if restart:
                folded.fold(())
                lines, folded = folded.lines() + plain.lines()[:-1], Journal()
                for line in lines:
                    folded.add(line)
    assert summary_of(folded).all.core_seconds == summary_of(plain).all.core_seconds


def test_the_file_stays_small_and_whole_after_100_000_pods(tmp_path):
    folder = ClusterFolder(tmp_path)
    writer, live = JournalWriter(folder), stay("live", 100, 10, over=False)
    writer.append([Line(stay=live)], [live.key])
    with folder.journal.open("ab") as file:
        file.write(b'\n{"stay":{"uid":"cut sho')
    for batch in range(0, 100_000, 25_000):
        pods = (stay(f"{n:036}", 1000 + 60 * n, 36, workload=f"Pod/{n}") for n in range(batch, batch + 25_000))
        writer.append((Line(stay=each) for each in pods), [live.key])
    journal = read_journal(folder)
    whole = summary_of(journal).all
    assert (whole.pods, whole.core_seconds, whole.queue_seconds) == (100_001, 7_200_020, 1_000_010)
    assert live.key in journal.stays and folder.journal.stat().st_size < 3 << 20


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"cpus": 8, "cpu_request": 8, "cpu_seconds": 3600}, {"cpu": "2"}),
        ({"cpus": 1, "cpu_request": 1, "cpu_seconds": 3}, {}),  # A Job's pod cannot have less than one.
        ({"cpus": 1, "cpu_request": 1, "cpu_seconds": 3, "workload": "Deployment/d"}, {"cpu": "50m"}),
        ({"cpus": 0.1, "cpu_request": 0.1, "cpu_seconds": 5400, "pool": "pack1"}, {"cpu": "2"}),
        ({"cpu_request": 2, "cpu_seconds": 7000, "memory_request": 16 * GI, "peak_memory": GI}, {"memory": "1536Mi"}),
        ({"cpu_request": 2, "cpu_seconds": 7000, "memory_request": 2 * GI, "peak_memory": GI}, {}),
        ({"cpus": 8, "cpu_request": 8}, {}),
        ({"cpus": 8, "cpu_request": 8, "cpu_seconds": 1, "seconds": 20}, {}),
    ],
)
def test_advice(fields, expected):
    assert {each.resource: each.request for each in advice_for([stay(**fields)])} == expected


def test_advice_ends_once_it_was_taken():
    before, after = stay(cpus=8, cpu_request=8, cpu_seconds=3600), stay("b", 9000, cpu_request=2, cpu_seconds=3600)
    assert advice_for([before]) and not advice_for([before, after])


@pytest.mark.parametrize("text", ["2h", " 2H ", "'2 hours'", "2 Hours Ago", "120m", "02:00:00"])
def test_since_as_a_duration(text):
    before, since = time.time(), parse_since(text)
    assert before <= since + 7200 <= time.time()


def test_since_as_a_date_or_as_nonsense():
    assert parse_since("2026-03-01") == parse_since("2026-03-01 00:00") == datetime(2026, 3, 1).timestamp()
    assert parse_since("1970-01-02t00:00:00z") == DAY
    with pytest.raises(HpkError, match="'tuesday' is no duration or date"):
        parse_since("tuesday")


@pytest.mark.parametrize("text", ["7", "14:00", "2026-03", "03-01"])
def test_since_does_not_guess(text):
    with pytest.raises(HpkError, match="could be a duration, a time or a date"):
        parse_since(text)


@pytest.mark.parametrize(
    ("kind", "name", "workload"),
    [
        ("ReplicaSet", "web-5d4f", "Deployment/web"),
        ("ReplicaSet", "web-own", "ReplicaSet/web-own"),
        ("Job", "nightly-29453760", "CronJob/nightly"),
        ("Job", "run-20260101", "Job/run-20260101"),
        ("", "", "Pod/p"),
    ],
)
def test_a_pods_workload(kind, name, workload):
    owners = [{"kind": kind, "name": name, "controller": True}] if kind else []
    about = {"name": "p", "creationTimestamp": "2026-01-01T00:00:01Z", "labels": {"pod-template-hash": "5d4f"}}
    assert workload_of({"metadata": about | {"ownerReferences": owners}}) == workload


@pytest.mark.parametrize("count", [1, 500])
def test_the_timeline_has_a_wait_and_a_run_for_each_pod_and_keeps_text_as_text(count):
    journal = journal_of(*(stay(f"{n}", 1000 + n, result="<&>") for n in range(count)))
    tips = [each.text for each in ElementTree.fromstring(timeline(journal.waits())).iterfind(".//{*}title")]
    assert len(tips) == 2 * count and tips[0] == "ns/pod-0: waited 10s" and "<&>" in tips[1]

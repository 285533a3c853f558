"""The link's messages, against the bytes that released agents and kubelets send."""

import contextlib
import json
import random

import pytest

from hpk.base import records
from hpk.base.records import BadRecordError
from hpk.model import messages as m
from hpk.model.network import DirectoryEntry, NetworkPlan, Service, ServicePort
from hpk.model.plan import Container, Plan
from hpk.model.report import Report

WEB = DirectoryEntry(service=Service((ServicePort("TCP", 80, (("10.244.0.2", 8080),)),)))
RELEASED = {
    '{"version":1,"uid":"u"}': m.Greeting(m.VERSION, "u"),
    '{"version":1,"uid":"u","ticket":"ab"}': m.Greeting(m.VERSION, "u", "ab"),
    '{"type":"dial","ticket":"ab"}': m.Dial("ab"),
    '{"type":"logs-wanted"}': m.LogsWanted(),
    '{"type":"logs-written"}': m.LogsWritten(),
    '{"type":"usage-wanted"}': m.UsageWanted(),
    '{"type":"usage","clock":1.5,"containers":{"c":[0.25,4096]}}': m.UsageMessage(1.5, {"c": (0.25, 4096)}),
    '{"type":"network"}': m.DirectoryReset(),
    '{"type":"network/hosts"}': m.EntryWanted("hosts"),
    '{"type":"network/10.96.0.5","entry":{"peer":null,"service":{"ports":[{"protocol":"TCP","port":80,'
    '"endpoints":[["10.244.0.2",8080]]}],"affinity":0},"home":false,"names":{}}}': m.EntryMessage("10.96.0.5", WEB),
    '{"type":"network-join"}': m.MemberJoin(),
    '{"type":"network-join","namespace":"ns"}': m.MemberJoin("ns"),
    '{"type":"network-join","ip":"10.244.0.3","contact":""}': m.MemberJoin(None, "10.244.0.3", ""),
    '{"type":"network-join","plan":{"mode":"host","ip":"","fast_path":null,"may_fall_back":false,'
    '"host_network":false,"shares":[],"pod_cidr":"10.244.0.0/16","service_cidr":"10.96.0.0/16","api_ip":"10.96.0.1",'
    '"joined":false,"interface":"","cni":"","subdomain":"","aliases":[],'
    '"dns":{"source":"cluster","servers":[],"searches":[],"options":[]},'
    '"policy":{"ingress":null,"egress":null,"outside":[],'
    '"own":{"namespace":"","labels":{},"namespace_labels":{},"ports":[]}}}}': m.MemberWelcome(NetworkPlan()),
    '{"type":"report","report":{"sequence":1,"job_id":"7","node":"n1","started_at":2.5,"host_ip":"","pod_ip":"",'
    '"network":"","initialized":false,"containers":[],"events":[],"failure":null,"doubtful":false,'
    '"finished":false}}': m.ReportMessage(Report(1, "7", "n1", 2.5)),
    '{"stdin":true,"stdout":true,"stderr":false,"tty":true,"kind":"exec","container":"c","command":["sh"]}': (
        m.CommandRequest(True, True, False, True, "exec", "c", ("sh",))
    ),
    '{"stdin":false,"stdout":true,"stderr":true,"tty":false,"kind":"attach","container":"c","command":[]}': (
        m.CommandRequest(False, True, True, False, "attach", "c")
    ),
    '{"kind":"connect","port":80}': m.ConnectRequest(port=80),
    '{"kind":"connect","host":"10.244.0.2","port":80}': m.ConnectRequest("10.244.0.2", 80),
    "{}": m.Accepted(),
    '{"error":"no"}': m.Failed("no"),
    '{"exit":0}': m.Exited(0),
    '{"rows":24,"columns":80}': m.Resize(24, 80),
    '{"leave":true}': m.Leave(),
}
ADDED = b',"term":0,"ends_at":0,"stuck":null'  # fields that the release ignores


@pytest.mark.parametrize("text", RELEASED)
def test_the_bytes_are_those_of_the_release(text):
    assert m.encode(RELEASED[text]).replace(ADDED, b"") == text.encode()
    assert m.decode(text.encode()) == RELEASED[text]


def test_a_plan_travels_as_it_is_stored():
    plan = Plan("u", "ns", "p", "p", (Container("main", "main", "Never", "image"),))
    text = b'{"type":"plan","plan":%b}' % records.dumps(plan)
    assert (m.encode(m.PlanMessage(plan)), m.decode(text)) == (text, m.PlanMessage(plan))


def test_unknown_messages_and_fields_are_ignored():
    for text in (b'{"type":"later"}', b'{"type":"connected"}', b'{"kind":"later"}', b'{"later":1}'):
        assert m.decode(text) is None
    assert m.decode(b'{"type":"dial","ticket":"ab","later":1}') == m.Dial("ab")


def test_a_damaged_message_raises_only_bad_record_error():
    chance = random.Random(1)
    junk = [None, 1, "x", [], [[]], {}, {"a": 1}]
    for _ in range(2000):
        data = json.loads(chance.choice(list(RELEASED)))
        data[chance.choice([*data, "type", "kind"])] = chance.choice(junk)
        text = json.dumps(chance.choice([data, data, data, chance.choice(junk)])).encode()
        with contextlib.suppress(BadRecordError):
            assert isinstance(m.decode(text[: chance.choice([None, None, 9])]), m.Message | None)

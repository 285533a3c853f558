"""NetworkPolicy as the API reference describes it, and the cluster's egress rules."""

from typing import Any

import pytest
from pydantic import ValidationError

from hpk.base.records import Json, from_json, to_json
from hpk.config.settings import NetworkSettings
from hpk.kubelet.network.planning import _egress_rules
from hpk.model.policy import PodIdentity, Policy, policy_for
from hpk.model.selectors import selects

SERVER = PodIdentity("shop", {"app": "db"}, {"team": "a"}, (("sql", "TCP", 5432),))
NEIGHBOUR = PodIdentity("shop", {"app": "web"}, {"team": "a"}, (("sql", "TCP", 1),))
FOREIGNER = PodIdentity("other", {"app": "web"}, {"team": "b"})
WEB, TEAM_B = {"matchLabels": {"app": "web"}}, {"matchLabels": {"team": "b"}}
IP = "10.244.0.7"


def policy(*specs: Json, namespace: str = "shop") -> Policy:
    objects = [{"metadata": {"namespace": namespace}, "spec": {"policyTypes": ["Ingress"], **spec}} for spec in specs]
    return from_json(Policy, to_json(policy_for(SERVER, objects, ())))


@pytest.mark.parametrize(
    ("parties", "admitted"),
    [
        ([], [NEIGHBOUR, FOREIGNER, None]),
        ([{"podSelector": {}}], [NEIGHBOUR]),
        ([{"podSelector": WEB}], [NEIGHBOUR]),
        ([{"namespaceSelector": {}}], [NEIGHBOUR, FOREIGNER]),
        ([{"namespaceSelector": TEAM_B}], [FOREIGNER]),
        ([{"namespaceSelector": TEAM_B, "podSelector": WEB}], [FOREIGNER]),
        ([{"namespaceSelector": TEAM_B, "podSelector": TEAM_B}], []),
        ([{"namespaceSelector": TEAM_B}, {"podSelector": WEB}], [NEIGHBOUR, FOREIGNER]),
        ([{"ipBlock": {"cidr": "10.0.0.0/8"}}], [NEIGHBOUR, FOREIGNER, None]),
        ([{"ipBlock": {"cidr": "10.0.0.0/8", "except": ["10.244.0.4/30"]}}], []),
        ([{"ipBlock": {"cidr": "::/0"}}], []),
    ],
)
def test_parties(parties: list[Json], admitted: list[PodIdentity | None]) -> None:
    rules = policy({"ingress": [{"from": parties}]})
    assert [client for client in (NEIGHBOUR, FOREIGNER, None) if rules.lets_in("TCP", 1, IP, client)] == admitted


@pytest.mark.parametrize(
    ("ports", "admitted"),
    [
        ([], "TCP/80 TCP/90 TCP/91 TCP/5432 UDP/80 ICMP/0"),
        ([{"port": 80}], "TCP/80"),
        ([{"port": 80, "endPort": 90}], "TCP/80 TCP/90"),
        ([{"protocol": "UDP"}], "UDP/80"),
        ([{"port": "sql"}, {"port": "nonesuch"}], "TCP/5432"),
        ([{"port": "sql", "protocol": "UDP"}], ""),
    ],
)
def test_ports(ports: list[Json], admitted: str) -> None:
    rules = policy({"ingress": [{"ports": ports}]})
    tried = [("TCP", 80), ("TCP", 90), ("TCP", 91), ("TCP", 5432), ("UDP", 80), ("ICMP", 0)]
    assert " ".join(f"{p}/{port}" for p, port in tried if rules.lets_in(p, port, IP, NEIGHBOUR)) == admitted


def test_only_policies_that_select_a_pod_isolate_it_and_they_add_up() -> None:
    assert policy({"podSelector": WEB}).ingress is policy({}, namespace="other").ingress is None
    assert (policy({}).ingress, policy({}).egress) == ((), None)
    assert policy({}, {"ingress": [{}]}).lets_in("TCP", 1, IP, None)


def test_a_named_port_of_an_egress_rule_is_the_servers() -> None:
    rules = policy({"policyTypes": ["Egress"], "egress": [{"ports": [{"port": "sql"}]}]})
    assert [port for port in (1, 5432) if rules.lets_out("TCP", port, IP, NEIGHBOUR)] == [1]
    assert not rules.lets_out("TCP", 1, "192.0.2.1", None)


@pytest.mark.parametrize(
    ("operator", "matches"),
    [("In", [True, False, False]), ("NotIn", [False, True, True]), ("Exists", [True, True, False]),
     ("DoesNotExist", [False, False, True])],
)  # fmt: skip
def test_expressions(operator: str, matches: list[bool]) -> None:
    selector = {"matchExpressions": [{"key": "k", "operator": operator, "values": ["a"]}]}
    assert [selects(selector, labels) for labels in ({"k": "a"}, {"k": "b"}, {})] == matches


def test_the_first_egress_rule_that_matches_decides() -> None:
    rules = [
        {"action": "allow", "cidr": " 10.1.2.3 ", "ports": [443, "50 - 60/UDP"]},
        {"action": "deny", "cidr": "10.9.9.9/8"},
    ]
    leaves = Policy(outside=_egress_rules(NetworkSettings.model_validate({"egress": rules}))).lets_leave
    assert leaves("TCP", 443, "10.1.2.3") and leaves("UDP", 53, "10.1.2.3") and leaves("TCP", 22, "11.0.0.1")
    assert not (leaves("TCP", 53, "10.1.2.3") or leaves("TCP", 443, "10.1.2.4") or leaves("ICMP", 0, "10.1.2.3"))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"pod_cidr": "10.96.0.0/12"}, "overlaps"),
        ({"pod_cidr": "fd00::/64"}, "not an IPv4 range"),
        ({"pod_cidr": "10.1.0.0/30"}, "prefix from"),
        ({"service_cidr": "127.0.0.0/16"}, "reserved"),
        ({"egress": [{"action": "deny", "ports": ["90-80"]}]}, "not a port"),
        ({"egress": [{"action": "deny", "ports": [65536]}]}, "not a port"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(settings: dict[str, Any], complaint: str) -> None:
    with pytest.raises(ValidationError, match=complaint):
        NetworkSettings.model_validate(settings)

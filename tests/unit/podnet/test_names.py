"""/etc/hosts, /etc/resolv.conf and DNS messages."""

import contextlib
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.records import Json
from hpk.kubelet.network.planning import dns_of
from hpk.model.network import NODE_DNS, NetworkPlan
from hpk.model.plan import Plan
from hpk.podnet.gateway import dns
from hpk.podnet.modes import names
from hpk.state.files import rewrite

NODE = "#\nnameserver 127.0.0.53\nnameserver 192.0.2.53 # spare\ndomain old\nsearch site.test. .\noptions edns0\n"
CLUSTER = "search ns.svc.cluster.local svc.cluster.local cluster.local site.test"
QUERY = b"\x12\x34\x01\x00\x00\x01" + bytes(6) + b"\x03WeB\x04test\x00\x00\x01\x00\x01"


def plan(hostname: str = "p", **network: Any) -> Plan:
    return Plan("uid", "ns", "p", hostname, (), network=NetworkPlan(**network))


@pytest.mark.parametrize(
    ("mode", "spec", "lines"),
    [
        ("overlay", {}, f"{CLUSTER}|nameserver 10.96.0.10|options ndots:5"),
        (
            "overlay",
            {"dnsPolicy": "Default"},
            f"search site.test|nameserver {NODE_DNS}|nameserver 192.0.2.53|options edns0",
        ),
        ("host", {}, "search site.test|nameserver 127.0.0.53|nameserver 192.0.2.53|options edns0"),
        ("host", {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.9"]}}, "nameserver 127.0.0.9"),
        (
            "overlay",
            {
                "dnsConfig": {
                    "searches": ["site.test", "more"],
                    "options": [{"name": "ndots", "value": "1"}, {"name": "x"}],
                }
            },
            f"{CLUSTER} more|nameserver 10.96.0.10|options ndots:1 x",
        ),
    ],
)
def test_resolv_conf(mode: str, spec: Json, lines: str) -> None:
    text = names.resolv_text(plan(mode=mode, dns=dns_of(spec)), NODE, cluster_dns=mode == "overlay")
    assert text.splitlines() == lines.split("|")


@pytest.mark.parametrize("hostname", ["db-0", "db-0.db.ns.svc.cluster.local"])
def test_hosts_has_the_full_name_first_and_aliases_last(hostname: str) -> None:
    text = names.hosts_text(plan(hostname, subdomain="db", aliases=(("192.0.2.1", ("a", "b")),)), "10.244.0.2")
    own = "10.244.0.2\tdb-0.db.ns.svc.cluster.local\tdb-0"
    assert text.endswith(f"ip6-allrouters\n{own}\n\n# Entries added by HostAliases.\n192.0.2.1\ta\tb\n")


def test_only_names_of_the_pods_own_namespace_have_the_short_form() -> None:
    text = names.cluster_hosts_text({"a.ns.svc": ("192.0.2.1",), "b.other.svc": ("192.0.2.2",)}, "ns")
    assert {"a", "a.ns", "a.ns.svc.cluster.local", "b.other"} <= set(text.split())
    assert "b" not in text.split()


def test_a_file_is_rewritten_in_place(tmp_path: Path) -> None:
    rewrite(path := tmp_path / "hosts", "a long first text\n")
    with path.open() as bound:
        rewrite(path, "short\n")
        assert bound.read() == "short\n"


def test_a_long_answer_keeps_the_records_that_fit() -> None:
    addresses = [f"192.0.2.{number}" for number in range(100)]
    question = dns.parse_query(QUERY)
    assert (question.name, question.room) == ("web.test", 512)
    short, fitting = dns.shorten(dns.reply(question, addresses), question), dns.reply(question, addresses[:30])
    assert (short[3:], short[2] ^ fitting[2]) == (fitting[3:], 0x2)
    assert dns.parse_query(QUERY + b"\x00\x00\x29\x10\x00" + bytes(6)).room == 4096


@given(st.binary(max_size=60), st.binary(min_size=500, max_size=600))
def test_junk_raises_only_value_errors(query: bytes, answer: bytes) -> None:
    with contextlib.suppress(ValueError):
        dns.reply(dns.parse_query(query))
    assert len(dns.shorten(answer, dns.parse_query(QUERY))) <= 512

"""What the kubelet publishes, and the mode that a cluster starts in."""

import asyncio
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import pytest

from hpk.base.records import Json
from hpk.config.settings import Settings
from hpk.kube.informer import Informer
from hpk.kubelet.network.cluster import ClusterNetwork
from hpk.kubelet.network.directory import DirectoryPublisher, Members, read_entries
from hpk.kubelet.network.planning import FAST_PATH, fast_path_of
from hpk.kubelet.network.services import HomeEndpoints, Services, service_of
from hpk.model.cause import RefusedError
from hpk.model.messages import Disconnected, EntryMessage, EntryWanted
from hpk.model.network import AgentContact, DirectoryEntry, NetworkPlan, Peer
from hpk.model.policy import PodIdentity
from hpk.podnet.modes.choice import Finding, choose, remember
from hpk.podnet.protocol import MEMBER_NAMES
from hpk.state.files import write_record
from hpk.state.layout import ClusterFolder

PORTS = [{"name": "a", "protocol": "TCP", "port": 80}, {"name": "b", "protocol": "UDP", "port": 80}]


class Links(list[tuple[str, str]]):
    def send(self, uid: str, message: Json) -> None:
        self.append((uid, message))


def publisher_in(folder: Path, links: Links | None = None) -> DirectoryPublisher:
    publisher = DirectoryPublisher(folder, cast(Any, Links() if links is None else links))
    publisher.inherit(read_entries(folder))
    return publisher


def endpoint(ip: str, **fields: Any) -> Json:
    return {"addresses": [ip], **fields}


def slice_of(*endpoints: Json) -> Json:
    metadata = {"namespace": "ns", "name": "web-1", "labels": {"kubernetes.io/service-name": "web"}}
    return {"metadata": metadata, "addressType": "IPv4", "ports": [{"name": "a", "port": 8080}], "endpoints": endpoints}


def test_stopping_endpoints_serve_only_while_none_is_ready() -> None:
    ready, unready = endpoint("10.0.0.1"), endpoint("10.0.0.2", conditions={"ready": False})
    stopping = endpoint("10.0.0.3", conditions={"ready": False, "serving": True, "terminating": True})
    for endpoints, expected in (((ready, unready, stopping), "10.0.0.1"), ((unready, stopping), "10.0.0.3")):
        service = service_of({"spec": {"ports": PORTS}}, [slice_of(*endpoints)])
        assert (service.endpoints("TCP", 80), service.endpoints("UDP", 80)) == (((expected, 8080),), ())


def test_names_for_pods_without_dns(tmp_path: Path) -> None:
    services, slices = (Informer(cast(Any, None), "") for _ in range(2))
    specs = {
        "web": {"clusterIPs": ["10.96.0.5"]},
        "alias": {"type": "ExternalName", "externalName": "web.ns.svc.cluster.local."},
    }
    for name, spec in specs.items():
        services.objects["ns", name] = {"metadata": {"namespace": "ns", "name": name}, "spec": spec}
    slices.objects["ns", "web-1"] = slice_of(endpoint("10.244.0.2", hostname="web-0"))
    view = Services(services, slices, publisher_in(tmp_path), lambda: None)
    assert view.names("") == dict.fromkeys(("web.ns.svc", "web-0.web.ns.svc", "alias.ns.svc"), ("10.244.0.2",))
    assert view.names("10.244.0.0/16")["web.ns.svc"] == ("10.96.0.5",)


def test_an_address_is_the_home_clusters_while_any_slice_lists_it(tmp_path: Path) -> None:
    publisher = publisher_in(tmp_path)
    home = HomeEndpoints("site", "10.244.0.0/16", publisher)
    item = slice_of(endpoint("10.1.0.1"), endpoint("10.244.0.2"), endpoint("192.0.2.1", nodeName="site"))
    for old, new in ((None, item), (None, item), (item, None)):
        home.on_slice(old, new)
        assert publisher.entries == {"10.1.0.1": DirectoryEntry(home=True)}
    home.on_slice(item, None)
    assert not publisher.entries


def test_addresses_are_kept_come_back_late_and_run_out(tmp_path: Path) -> None:
    members = Members("10.244.0.0/29", publisher_in(tmp_path))
    members.adopt("old", ("10.244.0.3",))
    assert members.assign("a", 1) == members.assign("a", 1) == ("10.244.0.4",)
    members.release("a")
    assert members.assign("b", 3) == ("10.244.0.5", "10.244.0.6", "10.244.0.2")
    with pytest.raises(RefusedError, match="every address"):
        members.assign("c", 2)
    assert members.assign("d", 1) == ("10.244.0.4",)


def test_a_change_reaches_only_those_who_asked(tmp_path: Path) -> None:
    publisher = publisher_in(tmp_path, links := Links())
    for asker, key in (("a", "x"), ("b", "y"), ("gone", "x")):
        publisher.receive(asker, EntryWanted(key))
    publisher.receive("gone", Disconnected())
    links.clear()
    for _ in range(2):
        publisher.publish("x", DirectoryEntry(home=True))
    assert links == [("a", EntryMessage("x", DirectoryEntry(home=True)))]


async def test_a_new_kubelet_serves_the_old_entries_until_it_knows_better(tmp_path: Path) -> None:
    old = publisher_in(tmp_path)
    writing = asyncio.create_task(old.write_files())
    for key in ("kept", "stale"):
        old.publish(key, DirectoryEntry(home=True))
    while len(list(tmp_path.glob("[ks]*"))) < 2:
        await asyncio.sleep(0.01)
    writing.cancel()
    (tmp_path / "damaged").write_text("{")
    new = publisher_in(tmp_path)
    assert new.entries == old.entries
    new.publish("kept", DirectoryEntry(home=True))
    new.drop_inherited()
    assert list(new.entries) == ["kept"]


def test_the_fast_path_follows_the_pod_then_its_namespace_then_the_settings() -> None:
    def wanted(own: str = "", inherited: str = "", **context: Any) -> bool | None:
        pod, namespace = ({"annotations": {FAST_PATH: value} if value else {}} for value in (own, inherited))
        return fast_path_of({"metadata": pod, "spec": {"containers": [{"securityContext": context}]}}, namespace, None)

    assert (wanted(), wanted(" ON", "off"), wanted("", "False")) == (None, True, False)
    assert (wanted(capabilities={"add": ["net_admin"]}), wanted("on", privileged=True)) == (False, True)
    with pytest.raises(RefusedError, match="on, off or auto"):
        wanted("fast")


@pytest.mark.parametrize(("words", "choice"), [("on True YES 1", True), ("off false No 0", False), ("auto AUTO", None)])
def test_the_fast_path_annotation_takes_each_spelling_of_a_switch(words: str, choice: bool | None) -> None:
    for word in words.split():
        pod = {"metadata": {"annotations": {FAST_PATH: f" {word}\n"}}, "spec": {"containers": []}}
        assert fast_path_of(pod, {}, not choice) is choice


def test_auto_takes_a_compute_nodes_word_over_this_hosts(tmp_path: Path) -> None:
    def chosen(**network: str) -> tuple[str, bool]:
        choice = choose(Settings.model_validate({"network": network}), folder)
        return choice.mode, choice.headless

    folder = ClusterFolder(tmp_path)
    assert chosen() == ("overlay", False)
    remember(folder, Finding("n1", "no namespaces"))
    assert (chosen(), chosen(cni="site")) == (("host", True), ("cni", False))
    assert chosen(mode="overlay", services="headless") == ("overlay", True)


@pytest.mark.parametrize("released_first", [False, True])
async def test_a_pod_that_was_deleted_while_the_kubelet_was_away_frees_its_addresses(tmp_path, released_first):
    folder, ips = ClusterFolder(tmp_path), ("10.244.0.2", "10.244.0.3")
    folder.network.mkdir()
    for ip in ips:
        write_record(folder.network / ip, DirectoryEntry(peer=Peer(AgentContact("n1", 1), PodIdentity())))
    others = {"other.ns.svc": ("10.244.0.4", "10.244.0.5")}
    write_record(folder.network / MEMBER_NAMES, DirectoryEntry(names={"gone.ns.svc": ips, **others}))
    network = ClusterNetwork(SimpleNamespace(folder=folder, links=Links(), info=SimpleNamespace(settings=Settings())))
    network.adopt("gone", NetworkPlan("overlay", ips[0], member_ips=ips))
    if released_first:
        network.release("gone")
    network._publisher.inherit(read_entries(folder.network))
    network.release("gone")
    network.release("never-planned")
    assert not network._members.owners and list(network._publisher.entries) == [MEMBER_NAMES]
    assert released_first or network._publisher.entries[MEMBER_NAMES].names == others
    writing = asyncio.create_task(network._publisher.write_files())
    async with asyncio.timeout(60):
        while list(folder.network.glob("10.*")):
            await asyncio.sleep(0.01)
    writing.cancel()

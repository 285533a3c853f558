"""The Ingress controller against an API server in memory, and the addresses that `hpk expose --ingress` prints."""

import asyncio
from types import SimpleNamespace

import pytest

from hpk.commands.expose_ingress import addresses_of
from hpk.controllers.ingress import DEFAULT, IngressController
from hpk.state.layout import ClusterFolder
from hpk.state.notices import read_notices
from tests.unit.control.api import MemoryApi


class Rig:
    """Traefik is a program that does not exist, so each attempt to start it leaves a notice."""

    def __init__(self, root):
        self.api, self.folder, self.task = MemoryApi(), ClusterFolder(root), None
        settings = SimpleNamespace(tools=SimpleNamespace(programs={"traefik": root / "absent"}))
        info = SimpleNamespace(tools=root, sockets=root, settings=settings, ports=SimpleNamespace(apiserver=20000))
        self.controller = IngressController(self.api, self.folder, info)

    async def until(self, holds):
        self.task = self.task or asyncio.create_task(self.controller.run())
        async with asyncio.timeout(60):
            while not holds():
                await asyncio.sleep(0.01)
        for _ in range(100):  # for whatever the controller would wrongly do next
            await asyncio.sleep(0)

    def default(self):
        ours = self.api.find("ingressclasses", "hpk")
        return ours and ours["metadata"]["annotations"][DEFAULT]

    def add_class(self, name, default="false"):
        self.api.add("ingressclasses", {"metadata": {"name": name, "annotations": {DEFAULT: default}}, "spec": {}})

    def add_ingress(self, name, annotations=None, **spec):
        meta = {"name": name, "namespace": "default", "annotations": annotations or {}}
        self.api.add("ingresses", {"metadata": meta, "spec": spec})


@pytest.fixture
async def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    rig.task.cancel()
    await rig.controller.traefik.want(False)


async def test_it_yields_to_another_default_until_that_has_gone(rig):
    await rig.until(lambda: rig.default() == "true")
    rig.add_class("own", "true")
    await rig.until(lambda: rig.default() == "false")
    rig.api.delete("ingressclasses", "own")
    await rig.until(lambda: rig.default() == "true")


async def test_the_users_choice_of_no_default_stays(rig):
    await rig.until(rig.default)
    rig.api.change("ingressclasses", "hpk", {"metadata": {"annotations": {DEFAULT: "false"}}})
    rig.add_ingress("plain")
    await rig.until(lambda: True)
    assert (rig.default(), rig.api.writes) == ("false", [("POST", "ingressclasses")])


async def test_a_cluster_that_has_a_controller_keeps_its_ingresses(rig):
    rig.add_class("nginx")
    rig.add_ingress("plain")
    rig.add_ingress("named", ingressClassName="nginx")
    await rig.until(rig.default)
    assert (rig.default(), rig.api.writes) == ("false", [("POST", "ingressclasses")])


async def test_a_users_own_class_named_hpk_is_left_alone(rig):
    rig.add_class("hpk", "true")
    rig.add_class("own", "true")
    rig.add_ingress("named", ingressClassName="hpk")
    await rig.until(lambda: rig.controller._installed)
    assert not rig.api.writes
    assert not rig.controller.traefik._task


async def test_an_older_ingress_is_taken_on_and_a_failure_is_told(rig):
    rig.add_ingress("plain")
    rig.add_ingress("annotated", {"kubernetes.io/ingress.class": "nginx"})
    await rig.until(lambda: rig.api.events("NotServed"))
    assert rig.api.find("ingresses", "plain")["spec"] == {"ingressClassName": "hpk"}
    assert not rig.api.find("ingresses", "plain")["status"]
    assert not rig.api.find("ingresses", "annotated")["spec"]
    assert read_notices(rig.folder)["ingress"] == rig.api.events("NotServed")[0]
    rig.api.delete("ingresses", "plain")
    await rig.until(lambda: not read_notices(rig.folder))


@pytest.mark.parametrize(
    ("spec", "urls"),
    [
        ({"defaultBackend": {}}, ["http://localhost:1"]),
        ({"rules": [{"host": "a.localhost"}]}, []),
        (
            {"rules": [{"http": {"paths": [{}, {"path": "/"}, {"path": "/x"}]}}]},
            ["http://localhost:1", "http://localhost:1/x"],
        ),
        ({"rules": [{"host": "a.b", "http": {"paths": [{}]}}], "tls": [{"hosts": ["*.b"]}]}, ["https://a.b:2"]),
        ({"rules": [{"host": "a.b", "http": {"paths": [{}]}}], "tls": [{"hosts": ["c.b"]}]}, ["http://a.b:1"]),
    ],
)
def test_addresses(spec, urls):
    ingress = {"metadata": {"namespace": "default", "name": "web"}, "spec": spec}
    assert [address.url for address in addresses_of([ingress], 1, 2)] == urls

import asyncio
import contextlib
import os
import ssl
import struct
from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.controlplane import pki
from hpk.link import server
from hpk.link.channel import Channel, Kind, LinkError
from hpk.link.client import LinkClient
from hpk.link.server import LinkServer
from hpk.link.tls import SERVER_NAME, TlsIdentity
from hpk.model.messages import (
    Accepted,
    Connected,
    ConnectRequest,
    Disconnected,
    LogsWritten,
    PlanMessage,
    ReportMessage,
)
from hpk.model.plan import Plan
from hpk.model.report import Report
from hpk.state.files import write_record
from hpk.state.layout import Contact
from tests.unit.streams.rig import CERTIFICATES, make_folder, until


class Pair:
    def __init__(self, root: Path) -> None:
        self.folder = make_folder(root)
        self.at_kubelet: list[Json] = []
        self.at_agent: list[Json] = []
        self.client = LinkClient(self.folder, "uid", self.at_agent.append, self._echo)

    async def start_server(self) -> None:
        self.server = LinkServer(self.folder)
        self.server.subscribe(lambda uid, message: self.at_kubelet.append(message))
        await self.server.start(0)
        write_record(self.folder.contact, Contact(("127.0.0.1",), self.server.port, 0, 0))

    async def check(self) -> None:
        await until(lambda: self.server.connected("uid"))
        with contextlib.closing(await self.server.open("uid", ConnectRequest())) as channel:
            await channel.send(Kind.DATA, b"hello")
            assert await channel.receive() == (Kind.DATA, b"hello")

    def tls(self, name: str) -> ssl.SSLContext:
        files = self.folder.certificate(name), self.folder.key(name), self.folder.certificate("link-ca")
        return TlsIdentity(*files, server=False).context()

    async def hung_up_on(self, data: bytes, tls: ssl.SSLContext | None = None) -> bool:
        name = SERVER_NAME if tls else None
        reader, writer = await asyncio.open_connection("127.0.0.1", self.server.port, ssl=tls, server_hostname=name)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            writer.write(data)
            await asyncio.wait_for(reader.read(), 60)
        return True

    async def _echo(self, request: Json, channel: Channel) -> None:
        if request != ConnectRequest():
            raise HpkError("no such thing")
        await channel.send_message(Accepted())
        await channel.send(*await channel.receive())


@pytest.fixture
async def pair(tmp_path: Path) -> AsyncIterator[Pair]:
    made = Pair(tmp_path)
    await made.start_server()
    agent = asyncio.create_task(made.client.run())
    yield made
    agent.cancel()
    made.server.close()
    await asyncio.sleep(0.01)


def frame(payload: bytes, kind: int = 0) -> bytes:
    return struct.pack("!BI", kind, len(payload)) + payload


async def test_only_the_newest_unsent_message_of_a_type_is_kept(pair: Pair) -> None:
    await pair.check()
    for number in range(100):
        pair.client.send(ReportMessage(Report(number, "", "", 0)))
        assert pair.server.send("uid", PlanMessage(Plan("uid", "", f"{number}" * 1_000_000, "", ())))
    pair.client.send(LogsWritten())
    await pair.client.flush()
    await until(lambda: len(pair.at_agent) == 2 and len(pair.at_kubelet) == 3)
    assert pair.at_kubelet == [Connected(), ReportMessage(Report(99, "", "", 0)), LogsWritten()]
    assert pair.at_agent[1].plan.name == "99" * 1_000_000
    assert not pair.server.send("other", LogsWritten())


async def test_the_agent_follows_the_kubelet_to_a_new_port(pair: Pair) -> None:
    await pair.check()
    pair.server.close()
    await until(lambda: Disconnected() in pair.at_agent)
    pair.client.send(LogsWritten())
    await pair.start_server()
    await until(lambda: LogsWritten() in pair.at_kubelet)
    await pair.check()


async def test_many_streams_open_at_once(pair: Pair) -> None:
    await asyncio.gather(*(pair.check() for _ in range(20)))


async def test_a_refusal_names_its_reason(pair: Pair) -> None:
    await pair.check()
    with pytest.raises(LinkError, match="no such thing"):
        await pair.server.open("uid", ConnectRequest(port=1))
    with pytest.raises(LinkError, match="not connected"):
        await pair.server.open("other", ConnectRequest())


async def test_strangers_and_junk_are_hung_up_on(pair: Pair) -> None:
    await pair.check()
    hello = frame(b'{"version":1,"uid":"uid"}')
    nameless = ssl.create_default_context(cafile=pair.folder.certificate("link-ca"))
    assert await pair.hung_up_on(os.urandom(4096))
    assert await pair.hung_up_on(hello, nameless)
    assert await pair.hung_up_on(hello, pair.tls("admin"))  # of another authority
    wrong_ticket = frame(b'{"version":1,"uid":"uid","ticket":[]}')
    for junk in (b"\0\xff\xff\xff\xff", frame(b"[]"), frame(b"{"), frame(b"{}"), frame(b"{}", kind=9), wrong_ticket):
        assert await pair.hung_up_on(junk, pair.tls("link-agent"))
    assert pair.at_kubelet == [Connected()]
    await pair.check()


async def test_silent_strangers_are_dropped_and_crowd_nobody_out(pair: Pair, monkeypatch: pytest.MonkeyPatch) -> None:
    await pair.check()
    monkeypatch.setattr(server, "MAX_STRANGERS", 4)
    silent = [await asyncio.open_connection("127.0.0.1", pair.server.port) for _ in range(10)]
    assert await silent[0][0].read() == b""
    await pair.check()
    monkeypatch.setattr(server, "STRANGER_SECONDS", 0.05)
    assert await pair.hung_up_on(b"")
    assert pair.at_kubelet == [Connected()]
    for _, writer in silent:
        writer.close()


async def test_renewed_certificates_are_used_without_a_restart(pair: Pair, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr("hpk.base.threads.PATIENCE", 60)  # so that both ends have read the new ones before they meet
    await pair.check()
    for certificate in CERTIFICATES[:3]:
        pair.folder.key(certificate.name).unlink()
        pki.ensure(pair.folder, certificate, 86400)
    await pair.check()
    pair.folder.key("link-server").write_text("half a key")
    await pair.check()

"""The site's end of the tunnel, on its Unix sockets."""

import asyncio
import contextlib
from pathlib import Path
from unittest.mock import AsyncMock, Mock

from hpk.config.settings import Settings
from hpk.controlplane.folder import create
from hpk.controlplane.health import endpoints, knock
from hpk.join import gateway
from hpk.join.invitation import TUNNEL_SOCKET
from hpk.join.mux import Mux
from hpk.state.layout import ClusterFolder
from tests.unit.control.test_homes import info_for


async def test_the_supervisors_probe_leaves_the_tunnel_up(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # A socket's path must be short.
    monkeypatch.setattr(gateway, "TlsIdentity", Mock())
    monkeypatch.setattr(gateway, "NOTE_SECONDS", 0.01)
    monkeypatch.setattr(asyncio, "start_server", AsyncMock())
    monkeypatch.setattr(asyncio, "open_connection", AsyncMock(return_value=(Mock(), Mock())))
    create(folder := ClusterFolder(tmp_path / "cluster"))
    folder.info.write_text(info_for(folder, Settings()).model_copy(update={"sockets": Path()}).model_dump_json())
    site, notes = asyncio.create_task(gateway.SiteEnd(folder).run()), asyncio.Queue()
    async with asyncio.timeout(30):
        while not (tmp_path / TUNNEL_SOCKET).exists():
            await asyncio.sleep(0.01)
        home = Mux(await asyncio.open_unix_connection(TUNNEL_SOCKET), AsyncMock(), notes.put_nowait, odd=True)
        session = asyncio.create_task(home.run())
        await notes.get()
        with knock(endpoints(folder)["gateway"]) as probe:
            while await asyncio.get_running_loop().sock_recv(probe, 100):
                pass
        while notes.qsize() < 20 and not session.done():
            await asyncio.sleep(0.01)
    assert not session.done()
    for task in (session, site):
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task

"""The site's end of the tunnel: `python -m hpk.join.gateway CLUSTER_DIR`.

It outlives SSH sessions, so its ports stay its own during a break. Each `hpk join --tunnel` hands it a new session.
"""

import asyncio
import contextlib
import logging
import os
import socket
import sys
from pathlib import Path

from hpk.base.records import Json
from hpk.base.streams import Stream
from hpk.base.threads import in_thread
from hpk.config.cluster import ClusterInfo
from hpk.join.invitation import API, KUBELET, NOTE_SECONDS, TUNNEL_SOCKET, Joined, Routes
from hpk.join.mux import Mux
from hpk.link.tls import TlsIdentity
from hpk.state.layout import ClusterFolder

log = logging.getLogger("gateway")

REQUEST_SECONDS = 30
PROBE_SOCKET = "gateway"  # for the supervisor, since whoever connects to the tunnel's socket replaces its session


class SiteEnd:
    def __init__(self, folder: ClusterFolder) -> None:
        self._folder, self._joined = folder, Joined(folder)
        self._info = ClusterInfo.model_validate_json(folder.info.read_bytes())
        self._mux: Mux | None = None
        # Pods in the node's own network have no way to the API but a port. The API server checks who calls.
        self._api_is_open = self._info.network.mode != "overlay"

    async def run(self) -> None:
        folder, ports = self._folder, self._info.ports
        files = folder.certificate("link-server"), folder.key("link-server"), folder.certificate("link-ca")
        await asyncio.start_server(
            self._serve_pod, "0.0.0.0", ports.webhook, ssl=TlsIdentity(*files, server=True).context()
        )
        await asyncio.start_server(self._serve_api, "0.0.0.0" if self._api_is_open else "127.0.0.1", ports.apiserver)
        await asyncio.start_unix_server(lambda _, writer: writer.close(), self._info.sockets / PROBE_SOCKET)
        invitation = self._joined.invitation()
        if invitation and not invitation.endpoint:
            await self._be_both_ends(invitation.routes)
        else:
            server = await asyncio.start_unix_server(self._serve_session, self._info.sockets / TUNNEL_SOCKET)
            await server.serve_forever()

    async def _be_both_ends(self, routes: Routes) -> None:
        """Without the chart, this host reaches the home cluster by itself."""
        site, home = [await asyncio.open_connection(sock=end) for end in socket.socketpair()]
        echo: Mux = Mux(home, routes.dial, lambda note: echo.note({}), odd=True)
        await asyncio.gather(echo.run(), self._serve_session(*site))

    async def _serve_session(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if self._mux:
            self._mux.close()  # sshd may take hours to notice that the last session is dead
        self._mux = mux = Mux((reader, writer), self._dial, self._on_note, odd=False)
        log.info("the tunnel is up")
        reports = asyncio.create_task(self._report(mux))
        try:
            await mux.run()
        except ConnectionError as error:
            log.warning("%s", error)
        finally:
            reports.cancel()

    async def _report(self, mux: Mux) -> None:
        while True:
            ready = False
            with contextlib.suppress(OSError):
                (await self._dial(KUBELET))[1].close()
                ready = True
            mux.note({"ready": ready})
            await asyncio.sleep(NOTE_SECONDS if ready else 0.5)

    def _on_note(self, note: Json) -> None:
        try:
            self._joined.renew_token(note.get("token", ""))
        except OSError as error:
            log.warning("cannot store the new token: %s", error)

    async def _dial(self, target: str) -> Stream:
        if target != KUBELET:
            raise PermissionError("the tunnel leads only to the kubelet")
        return await asyncio.open_connection("127.0.0.1", self._info.ports.kubelet)

    async def _serve_api(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            ends = writer.get_extra_info("peername"), writer.get_extra_info("sockname")
            if self._mux and (self._api_is_open or await in_thread(owner_of, *ends) == os.getuid()):
                await self._mux.forward(API, reader, writer)

    async def _serve_pod(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """An agent asks for an address of the home cluster, with HTTP CONNECT."""
        with contextlib.closing(writer):
            try:
                request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), REQUEST_SECONDS)
                _, target, _ = request.decode().split(maxsplit=2)
                if not self._mux:
                    raise ConnectionError("the tunnel is down")
                lane = await self._mux.open(target)
            except (OSError, ValueError, EOFError, asyncio.LimitOverrunError) as error:
                writer.write(f"HTTP/1.1 502 {' '.join(str(error).split())}\r\n\r\n".encode())
            else:
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                await lane.carry((reader, writer))


def owner_of(local: tuple[str, int], remote: tuple[str, int]) -> int | None:
    """The user who holds this host's TCP socket with those two ends."""
    wanted = [f"{int.from_bytes(socket.inet_aton(ip), sys.byteorder):08X}:{port:04X}" for ip, port in (local, remote)]
    with open("/proc/net/tcp") as table:
        for fields in map(str.split, table):
            if fields[1:3] == wanted and fields[9] != "0":  # a closed socket has no inode, and shows as root's
                return int(fields[7])
    return None


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    asyncio.run(SiteEnd(ClusterFolder(Path(sys.argv[1]))).run())

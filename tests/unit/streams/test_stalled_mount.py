"""The kubelet's ports and its API client go on while the state folder's filesystem is away."""

import asyncio
import contextlib
import errno
import io
import os
import threading

import pytest
from aiohttp import web

from hpk.kube.api import Api
from hpk.link.client import LinkClient
from tests.unit.streams.rig import Rig, free_port, until


@contextlib.contextmanager
def away(root, how):
    """Calls under `root` hang, or fail with ESTALE. One on the event loop's thread fails the test."""
    back, on_the_loop = threading.Event(), []

    def guarded(real):
        def call(path, *arguments, **named):
            if str(path).startswith(str(root)):
                if threading.current_thread() is threading.main_thread():
                    on_the_loop.append(path)
                elif how == "stale":
                    raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
                else:
                    back.wait()
            return real(path, *arguments, **named)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in (os, "stat"), (os, "listdir"), (io, "open"), (io, "FileIO"):
            patch.setattr(module, name, guarded(getattr(module, name)))
        try:
            yield
        finally:
            back.set()
    assert not on_the_loop


@pytest.mark.parametrize("how", ["stalled", "stale"])
async def test_exec_and_new_links_use_the_certificates_that_are_loaded(tmp_path, how):
    async with Rig(tmp_path) as rig:
        await rig.start()
        await rig.container("sleep 1000")
        other = LinkClient(rig.folder, "other", lambda message: None, None)
        await other._identity.current()  # An agent loads its certificate when it starts.
        with away(rig.folder.pki, how), away(rig.known.folder.logs, how):
            logs = rig.spawn(rig.get("/containerLogs/ns/p/main"))
            rig.spawn(other.run())
            await until(lambda: rig.links.connected("other"))
            async with rig.websocket("/exec/ns/p/main", command=["echo", "hello"], output=1) as socket:
                assert b"\x01hello\n" in [message.data async for message in socket]
        assert (await logs)[0] == 200


@pytest.mark.parametrize("how", ["stalled", "stale"])
async def test_api_requests_use_the_last_token_that_could_be_read(tmp_path, how):
    async def answer(request):
        return web.json_response({"login": request.headers["Authorization"]})

    port, token = free_port(), tmp_path / "token"
    (tmp_path / "config").write_text(f"""
        current-context: c
        contexts: [{{name: c, context: {{cluster: c, user: u}}}}]
        clusters: [{{name: c, cluster: {{server: "http://127.0.0.1:{port}"}}}}]
        users: [{{name: u, user: {{tokenFile: token}}}}]
    """)
    async with contextlib.AsyncExitStack() as stack:
        await (runner := web.ServerRunner(web.Server(answer))).setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", port).start()
        api = await stack.enter_async_context(Api(tmp_path / "config"))
        token.write_text("old")
        assert await api.get("/") == {"login": "Bearer old"}
        token.write_text("new")
        with away(tmp_path, how):
            assert await api.get("/") == {"login": "Bearer old"}
        async with asyncio.timeout(60):
            while await api.get("/") != {"login": "Bearer new"}:
                pass

"""Puts the kubelet's port together."""

import asyncio
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError

from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.auth import AccessControl
from hpk.kubelet.server.busy import watch_packed_pools
from hpk.kubelet.server.forward import PortForward
from hpk.kubelet.server.logs import Logs
from hpk.kubelet.server.metrics_api import MetricsApi, keep_registered
from hpk.kubelet.server.prometheus import Prometheus
from hpk.kubelet.server.remote import RemoteCommands
from hpk.kubelet.server.summary import Summary
from hpk.kubelet.server.usage import UsageMeter
from hpk.link.server import TlsListener

MAX_URL = 1 << 20  # The URL holds the command of an exec.


async def start(deps: Dependencies) -> None:
    """Return once the port listens."""
    access = AccessControl(deps, admit=lambda transport: listener.admit(transport))
    runner = web.AppRunner(
        _application(deps, access),
        access_log=None,
        logger=_quiet_logger(),
        max_line_size=MAX_URL,
        shutdown_timeout=0.1,
    )
    await runner.setup()
    assert runner.server
    listener: TlsListener = TlsListener(runner.server, access.identity)
    await listener.start(deps.info.ports.kubelet, "127.0.0.1" if deps.info.node_endpoint else "")
    deps.spawn(_close_at_the_end(listener, runner))
    if not deps.info.joined:
        deps.spawn(keep_registered(deps, deps.folder.certificate("ca").read_bytes()))


def _application(deps: Dependencies, access: AccessControl) -> web.Application:
    async def healthz(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def pods(_: web.Request) -> web.Response:
        items = [known.pod for known in deps.known.values()]
        return web.json_response({"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items})

    app = web.Application(middlewares=[access.check])
    app.add_routes([web.get("/healthz", healthz), web.get("/pods", pods)])
    meter = UsageMeter(deps)
    deps.spawn(watch_packed_pools(deps, meter))
    for part in Logs(deps), RemoteCommands(deps), PortForward(deps), Summary(deps, meter), Prometheus(deps, meter):
        app.add_routes(part.routes())
    app.add_routes(MetricsApi(deps, meter).routes())
    return app


def _quiet_logger() -> logging.Logger:
    """aiohttp logs each malformed request with a traceback, with which a stranger could fill the user's quota."""
    logger = logging.getLogger(__name__)
    logger.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))
    return logger


async def _close_at_the_end(listener: TlsListener, runner: web.AppRunner) -> None:
    try:
        await asyncio.Event().wait()
    finally:
        listener.close()
        await runner.cleanup()

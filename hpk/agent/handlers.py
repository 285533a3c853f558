"""Carries out one probe or one hook."""

import asyncio
import signal

from hpk.agent.runtime.base import RunningContainer, StartError
from hpk.model.plan import Handler
from hpk.podnet.interface import PodNetwork

OUTPUT_KEPT = 10 << 10


async def run_hook(handler: Handler, container: RunningContainer, network: PodNetwork) -> str:
    """Why it failed, or nothing if it passed."""
    try:
        return await run_handler(handler, container, network, None)
    except StartError as error:
        return str(error)


async def run_handler(handler: Handler, container: RunningContainer, network: PodNetwork, timeout: float | None) -> str:
    """Why it failed, or nothing if it passed. Raises StartError if it could not be tried."""
    try:
        async with asyncio.timeout(timeout):
            return await _run(handler, container, network)
    except TimeoutError:
        return f"timed out after {timeout}s"
    except (OSError, EOFError, ValueError) as error:
        return str(error) or type(error).__name__


async def _run(handler: Handler, container: RunningContainer, network: PodNetwork) -> str:
    if handler.kind == "sleep":
        await asyncio.sleep(handler.seconds)
        return ""
    if handler.kind == "exec":
        return await _execute(handler, container)
    if not handler.port:
        raise StartError("the port's name is not one of the container's ports")
    host = handler.host or network.pod_ip
    if handler.kind == "tcp":
        (await network.connect(host, handler.port)).close()
        return ""
    from hpk.agent import requests  # few pods need it

    return await (requests.http_get if handler.kind == "http" else requests.grpc_health)(handler, host, network)


async def _execute(handler: Handler, container: RunningContainer) -> str:
    process = await container.exec(handler.command)
    output = bytearray()

    async def collect(stream: asyncio.StreamReader) -> None:
        while data := await stream.read(1 << 16):
            output.extend(data[: OUTPUT_KEPT - len(output)])

    readers = [asyncio.create_task(collect(stream)) for stream in (process.stdout, process.stderr) if stream]
    try:
        code = await process.wait()
        if code:
            await asyncio.wait(readers, timeout=0.2)  # a child that it left behind may hold the pipes
    finally:
        process.signal(signal.SIGKILL)
    return (output.decode(errors="replace").strip() or f"command exited with {code}") if code else ""

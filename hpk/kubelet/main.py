"""The kubelet's process: wires its parts together, and runs or drains."""

import argparse
import asyncio
import contextlib
import gc
import logging
import logging.handlers
import queue
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

from prometheus_client import REGISTRY

from hpk.backends.router import Router
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.config.cluster import ClusterInfo
from hpk.images.store import ImageStore
from hpk.kube.api import Api, path_of
from hpk.kube.informer import Informer
from hpk.kubelet.accounts import Accounts
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import Events
from hpk.kubelet.inputs.planner import Planner
from hpk.kubelet.network.cluster import ClusterNetwork
from hpk.kubelet.node import Node
from hpk.kubelet.pods.workers import Workers
from hpk.kubelet.server import app
from hpk.link.server import LinkServer
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

LOG_BACKLOG = 20_000
COLLECT_EVERY = 1800
DRAIN_API_WAIT = 3
DRAIN_WAIT = 60  # beyond the pods' grace period


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hpk.kubelet")
    parser.add_argument("folder", type=Path, help="the cluster's state folder")
    parser.add_argument("--drain", action="store_true", help="end all of the cluster's jobs, and exit")
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each running pod
    gc.freeze()
    gc.set_threshold(20_000)  # with thousands of pods cached, the default spends its time walking them
    folder = ClusterFolder(arguments.folder.absolute())
    with _logging_in_a_thread():
        try:
            with contextlib.suppress(asyncio.CancelledError):
                asyncio.run(_run(folder, _drain if arguments.drain else _serve))
        except* HpkError as errors:
            log.error("%s", errors.exceptions[0])
            sys.exit(1)


class _LogQueue(logging.handlers.QueueHandler):
    def emit(self, record: logging.LogRecord) -> None:
        """The record is queued unformatted, since formatting a traceback reads hpk's own files."""
        with contextlib.suppress(queue.Full):
            self.enqueue(record)


@contextlib.contextmanager
def _logging_in_a_thread() -> Iterator[None]:
    """The log is a file on the shared filesystem. While that stalls, lines wait in memory, up to a limit."""
    lines: queue.Queue[logging.LogRecord] = queue.Queue(LOG_BACKLOG)
    output = logging.StreamHandler()
    output.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[_LogQueue(lines)])
    writer = logging.handlers.QueueListener(lines, output)
    writer.start()
    try:
        yield
    finally:
        writer.stop()


@frozen
class _Kubelet:
    deps: Dependencies
    images: ImageStore
    network: ClusterNetwork
    planner: Planner
    workers: Workers


class _StoppedError(Exception):
    """Ends the task group."""


async def _run(folder: ClusterFolder, work: Callable[[_Kubelet], Awaitable[None]]) -> None:
    info = ClusterInfo.model_validate_json(folder.info.read_bytes())
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    links = LinkServer(folder)
    async with Api(folder.service_kubeconfig) as api:
        try:
            async with asyncio.TaskGroup() as tasks:
                backend = Router(folder, info, lambda uid: workers.wake(uid), links)
                pods = Informer(api, path_of("pods"), fields=f"spec.nodeName={info.settings.node.name}")
                events = Events(api, info.settings.node.name)
                deps = Dependencies(folder, info, api, links, backend, events, tasks, pods)
                images, network = ImageStore(info.images, info.tools, info.settings), ClusterNetwork(deps)
                planner = Planner(deps, images, network)
                workers = Workers(deps, planner)
                accounts = Accounts(deps)
                await workers.adopt()
                for service in (backend.run(), events.run(), pods.run(), accounts.run()):
                    deps.spawn(service)
                with contextlib.closing(workers):
                    await work(_Kubelet(deps, images, network, planner, workers))
                await accounts.flush()
                raise _StoppedError
        except* _StoppedError:
            pass
        finally:
            links.close()


async def _serve(kubelet: _Kubelet) -> None:
    deps, workers = kubelet.deps, kubelet.workers
    for uid, network in workers.networks().items():
        kubelet.network.adopt(uid, network)
    unread = set(deps.unread)
    await kubelet.planner.start()
    await deps.pods.synced.wait()
    await kubelet.network.reserve(unread)
    workers.follow()
    await deps.links.start(deps.info.ports.link)
    await app.start(deps)
    node = Node(deps, kubelet.images.catalog)
    REGISTRY.register(node)
    deps.spawn(node.run())
    log.info("node %s is up with %d pods", deps.info.settings.node.name, len(deps.known))
    while True:
        await asyncio.sleep(COLLECT_EVERY)
        planned = {path for plan in workers.plans().values() for path in plan.image_files()}
        try:
            await kubelet.images.collect(planned | kubelet.planner.image_files())
        except (HpkError, OSError) as error:
            log.warning("cannot collect unused images: %s", error)


async def _drain(kubelet: _Kubelet) -> None:
    """End all jobs, for `hpk down`. The API server may be gone already, so nothing here depends on it."""
    deps, workers = kubelet.deps, kubelet.workers
    grace = deps.info.settings.pods.shutdown_grace
    workers.shut_down(grace)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_API_WAIT):
            await deps.pods.synced.wait()
        workers.follow()
    with contextlib.suppress(OSError, HpkError):  # Without the link, signals and the state folder serve.
        await deps.links.start(deps.info.ports.link)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(grace + DRAIN_WAIT):
            await workers.drained()
    await deps.backend.shut_down()

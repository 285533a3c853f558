"""The kubelet's process: wires its parts together, and runs or drains."""

import argparse
import asyncio
import contextlib
import gc
import logging
import resource
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from hpk.backends.open import open_backend
from hpk.base.errors import HpkError
from hpk.config.cluster import ClusterInfo
from hpk.images.store import ImageStore
from hpk.kube.api import Api, path_of
from hpk.kube.informer import Informer
from hpk.kubelet import metrics
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.events import Events
from hpk.kubelet.inputs.objects import Objects
from hpk.kubelet.inputs.planner import Planner, Supplies
from hpk.kubelet.network.cluster import ClusterNetwork
from hpk.kubelet.node import Node
from hpk.kubelet.pods.state import Kit
from hpk.kubelet.pods.workers import Workers
from hpk.kubelet.server import app
from hpk.link.server import LinkServer
from hpk.state.layout import ClusterFolder

log = logging.getLogger(__name__)

COLLECT_EVERY = 1800
DRAIN_API_WAIT = 3
DRAIN_WAIT = 60  # beyond the pods' grace period


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m hpk.kubelet")
    parser.add_argument("folder", type=Path, help="the cluster's state folder")
    parser.add_argument("--drain", action="store_true", help="end all of the cluster's jobs, and exit")
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # one for each running pod
    gc.freeze()
    gc.set_threshold(20_000)  # with thousands of pods cached, the default spends its time walking them
    folder = ClusterFolder(arguments.folder.absolute())
    try:
        with contextlib.suppress(asyncio.CancelledError):
            asyncio.run(_drain(folder) if arguments.drain else _serve(folder))
    except* HpkError as errors:
        log.error("%s", errors.exceptions[0])
        sys.exit(1)


class _StoppedError(Exception):
    """Ends the task group."""


@contextlib.asynccontextmanager
async def _assembled(folder: ClusterFolder) -> AsyncIterator[tuple[Dependencies, Workers, Supplies]]:
    info = ClusterInfo.model_validate_json(folder.info.read_bytes())
    task = asyncio.current_task()
    assert task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    links = LinkServer(folder)
    async with Api(folder.service_kubeconfig) as api:
        try:
            async with asyncio.TaskGroup() as tasks:
                backend = open_backend(folder, info, lambda uid: workers.wake(uid))
                pods = Informer(api, path_of("pods"), fields=f"spec.nodeName={info.settings.node.name}")
                deps = Dependencies(folder, info, api, links, backend, tasks, pods)
                events = Events(api, info.settings.node.name)
                images = ImageStore(info.images, info.tools, info.settings)
                supplies = Supplies(deps, Objects(deps), images, ClusterNetwork(deps), events)
                kit = Kit(info, api, links, backend, events, tasks.create_task, lambda uid: Planner(supplies, uid))
                workers = Workers(kit, folder)
                deps.known, deps.replan = workers.known, workers.replan
                await workers.adopt()
                for work in (backend.run(), events.run(), pods.run()):
                    deps.spawn(work)
                with contextlib.closing(workers):
                    yield deps, workers, supplies
                raise _StoppedError
        except* _StoppedError:
            pass
        finally:
            links.close()


async def _serve(folder: ClusterFolder) -> None:
    async with _assembled(folder) as (deps, workers, supplies):
        for uid, plan in workers.plans().items():
            supplies.network.adopt(uid, plan.network)
        await supplies.start()
        await deps.pods.synced.wait()
        workers.follow(deps.pods)
        await deps.links.start(deps.info.ports.link)
        await app.start(deps)
        metrics.watch(deps.known)
        deps.spawn(Node(deps).run())
        log.info("node %s is up with %d pods", deps.info.settings.node.name, len(deps.known))
        while True:
            await asyncio.sleep(COLLECT_EVERY)
            plans = workers.plans().values()
            try:
                await supplies.images.collect({c.image.path for plan in plans for c in plan.containers if c.image})
            except (HpkError, OSError) as error:
                log.warning("cannot collect unused images: %s", error)


async def _drain(folder: ClusterFolder) -> None:
    async with _assembled(folder) as (deps, workers, _):
        grace = deps.info.settings.pods.shutdown_grace
        workers.shut_down(grace)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_API_WAIT):
                await deps.pods.synced.wait()
            workers.follow(deps.pods)
        with contextlib.suppress(OSError, HpkError):  # without the link, signals and the state folder serve
            await deps.links.start(deps.info.ports.link)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace + DRAIN_WAIT):
                await workers.drained()
        await deps.backend.shut_down()

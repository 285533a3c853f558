"""The scheduler, the webhook, the provisioner and Ingress: `python -m hpk.controllers CLUSTER_DIR`."""

import asyncio
import contextlib
import logging
import sys
from pathlib import Path

from hpk.base.backoff import Backoff
from hpk.base.python import module_command
from hpk.base.threads import in_thread
from hpk.config.cluster import ClusterInfo
from hpk.controllers import bootstrap, operator
from hpk.controllers.ingress import IngressController
from hpk.controllers.relocation import repoint_volumes
from hpk.controllers.scheduler import PodScheduler
from hpk.etcd import upkeep
from hpk.kube.api import Api
from hpk.state.installation import Installation
from hpk.state.layout import ClusterFolder


async def serve(folder: ClusterFolder) -> None:
    """All state is in the API server, so SIGTERM may end this at any point."""
    info = ClusterInfo.model_validate_json(folder.info.read_bytes())
    async with Api(folder.service_kubeconfig) as api, asyncio.TaskGroup() as tasks:
        await bootstrap.install(api, folder, info)
        await repoint_volumes(api, folder)
        sweeper = tasks.create_task(_remove_old_versions())
        scheduler = tasks.create_task(PodScheduler(api, info.settings.node.name).run())
        announcer = tasks.create_task(bootstrap.announce(api, info))
        keeper = tasks.create_task(upkeep.run(folder, info))
        ingress = tasks.create_task(IngressController(api, folder, info).run())
        await operator.run(api, folder, info)
        for task in (scheduler, announcer, keeper, ingress, sweeper):
            task.cancel()


async def _remove_old_versions() -> None:
    """A short process does the work, so that this one stays small. It is not started once they are all gone."""
    installation, backoff = Installation.find(), Backoff(15, 600, 1.25)
    if not installation:
        return
    while await in_thread(installation.old_versions):
        await asyncio.sleep(backoff.next())
        with contextlib.suppress(OSError):
            process = await asyncio.create_subprocess_exec(*module_command("hpk.controlplane.versions"))
            await process.wait()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("hpk").setLevel(logging.INFO)
    asyncio.run(serve(ClusterFolder(Path(sys.argv[1]))))

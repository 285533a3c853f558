"""The scheduler, the Service webhook and the volume provisioner: `python -m hpk.controllers CLUSTER_DIR`."""

import asyncio
import logging
import sys
from pathlib import Path

from hpk.config.cluster import ClusterInfo
from hpk.controllers import bootstrap, operator
from hpk.controllers.scheduler import PodScheduler
from hpk.kube.api import Api
from hpk.state.layout import ClusterFolder


async def serve(folder: ClusterFolder) -> None:
    """All state is in the API server, so SIGTERM may end this at any point."""
    info = ClusterInfo.model_validate_json(folder.info.read_bytes())
    async with Api(folder.service_kubeconfig) as api, asyncio.TaskGroup() as tasks:
        await bootstrap.install(api, folder, info)
        scheduler = tasks.create_task(PodScheduler(api, info.settings.node.name).run())
        announcer = tasks.create_task(bootstrap.announce(api, info))
        await operator.run(api, folder, info)
        scheduler.cancel()
        announcer.cancel()


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("hpk").setLevel(logging.INFO)
    asyncio.run(serve(ClusterFolder(Path(sys.argv[1]))))

"""Chooses what starts a pod's containers. Each kind is imported only if it is used."""

import asyncio
import dataclasses
import functools
import os
from collections.abc import Callable
from pathlib import Path

from hpk.agent.runtime.interface import Runtime
from hpk.agent.runtime.node.fabric import has_fabric
from hpk.agent.runtime.node.scratch import sweep
from hpk.agent.runtime.processes import Children
from hpk.agent.runtime.rootfs import Roots, mount_image, unpack
from hpk.agent.runtime.volumes import PodVolumes
from hpk.base.shortage import start_thread_soon
from hpk.model.cause import Cause
from hpk.model.plan import Plan
from hpk.model.variables import job_variables
from hpk.podnet.interface import PodNetwork
from hpk.state.layout import PodFolder
from hpk.tools.paths import Tools

_SWEEP_AFTER = 30  # Abandoned folders are removed this late so that short pods do not pay for it.


def _is_noexec(folder: Path) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


async def open_runtime(
    plan: Plan, folder: PodFolder, scratch: Path, network: PodNetwork, warn: Callable[[Cause], None]
) -> Runtime:
    if plan.needs_fabric and not has_fabric():
        warn(Cause("NoFabric", f"Node {job_variables().node} has no InfiniBand or Slingshot device to give the pod"))
    children = Children()
    has_parent = job_variables().parent != "none"
    parallel = plan.parallel
    if parallel and parallel.launcher == "once":  # Its mpirun must find itself in Slurm's list of nodes.
        plan = dataclasses.replace(plan, hostname=os.uname().nodename)
    tools = Tools(Path(plan.tools))
    roots = Roots(scratch, tools, children, overflow=folder.shared)
    # Ranks see none of the agent's mounts.
    open_image = functools.partial(
        mount_image if has_parent and not parallel else unpack, tools=tools, children=children
    )
    if parallel:
        folder.shared.mkdir(0o700, exist_ok=True)
        volumes = PodVolumes(folder.shared_volumes, folder.shared_volumes, mounts=False, open_image=open_image)
    else:
        if has_parent and any(volume.kind == "empty" for volume in plan.volumes) and _is_noexec(scratch):
            await roots.allow_programs(scratch / "volumes")
        volumes = PodVolumes(scratch / "volumes", scratch / "run/volumes", mounts=has_parent, open_image=open_image)
    runtime: Runtime
    if has_parent:
        from hpk.agent.runtime.crun.runtime import CrunRuntime

        runtime = CrunRuntime(plan, scratch, network, children, volumes, roots)
    else:
        from hpk.agent.runtime.apptainer.runtime import ApptainerRuntime

        runtime = ApptainerRuntime(plan, scratch, network, children, volumes)
    asyncio.get_running_loop().call_later(_SWEEP_AFTER, start_thread_soon, lambda: sweep(scratch.parent))
    if not parallel:
        return runtime
    from hpk.agent.runtime.mpi.runtime import FirstNode, ParallelRuntime

    return ParallelRuntime(parallel, FirstNode(runtime, folder, scratch, network, children, volumes, tools, warn))

"""`hpk status`: gathers what it shows. Scripts read the JSON form, so add keys, and change none."""

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path

from hpk.backends.jobs.usage import read_usage
from hpk.backends.record import read_job
from hpk.base.errors import HpkError
from hpk.base.records import Json
from hpk.commands.concerns import concerns
from hpk.commands.workloads import why
from hpk.config.cluster import ClusterInfo
from hpk.controlplane.diagnosis import diagnose
from hpk.controlplane.folder import lack_of_room
from hpk.controlplane.job import read_chain
from hpk.controlplane.lease import ComponentState, StopRequest, newest_lease
from hpk.core.request.annotations import JOB_ID
from hpk.kube.api import Api, path_of
from hpk.state.layout import ClusterFolder
from hpk.state.notices import read_notices
from hpk.state.origin import is_copy
from hpk.state.terms import current_folder
from hpk.state.volumes import own_volumes

COPY = "This home is a copy of another. `hpk up` makes it a cluster of its own."
COUNTING_SECONDS = 2  # for each folder; a volume can hold millions of files


def overview(folder: ClusterFolder, info: ClusterInfo) -> Json:
    copied = is_copy(folder)  # Then the lease and the jobs are the original's.
    lease = None if copied else newest_lease(folder)
    alive = lease is not None and lease.alive()
    owner = lease.owner() if lease else None
    components = {}
    if owner and alive:
        components = owner.components | {"supervisor": ComponentState(owner.pid)}
    ended = "drain" if copied else owner.ended if owner else ""
    faults = {name: fault for name, state in components.items() if (fault := _fault(folder, name, state))}
    down = [name for name in ("etcd", "apiserver") if name in components and not _works(components[name])]
    pods, problem = asyncio.run(_pods(folder, info)) if alive and not down else ([], "")
    usage, caps = read_usage(folder), info.settings.slurm
    report: Json = {
        "running": alive,
        "stopped_because": "" if alive else (owner and owner.reason) or ("" if ended else "it crashed or was killed"),
        "jobs_may_run": alive or ended != "drain",
        "host": info.host,
        "job": owner.job if owner and alive else "",
        "as_job": not copied and read_chain(folder) is not None,
        "backend": info.backend,
        "api": "" if info.joined else f"https://{info.address}:{info.ports.apiserver}",
        "api_problem": f"{down[0]} is not running" if down else problem,
        "deadline": ((lease and alive and lease.stop_request()) or StopRequest()).deadline or None,
        "network": info.network.model_dump(),
        "components": {
            name: {
                "pid": each.pid or None,
                "running": bool(each.pid),
                "healthy": _works(each),
                "restarts": each.restarts,
            }
            for name, each in components.items()
        },
        "notices": [COPY] if copied else [*faults.values(), *read_notices(folder).values()],
        "pods": pods,
        "crash_looping": [f"{pod['namespace']}/{pod['name']}" for pod in pods if pod["crash_looping"]],
        "core_hours": {"used": round(usage.core_hours, 4), "cap": caps.core_hours},
        "gpu_hours": {"used": round(usage.gpu_hours, 4), "cap": caps.gpu_hours},
        "disk": {
            "state": _measure([folder.root], skip=info.volumes),
            "volumes": _measure([path for path in own_volumes(folder) if path.exists()]),
            "images": _measure([info.images]),
            "tools": _measure([info.tools]),
            "problem": lack_of_room(folder),
            "free_bytes": shutil.disk_usage(folder.root).free,
        },
    }
    return report | {"concerns": concerns(folder, info, report)}


def _works(state: ComponentState) -> bool:
    return bool(state.pid) and state.responding


def _fault(folder: ClusterFolder, name: str, state: ComponentState) -> str:
    if state.pid and not state.responding:
        return f"{name} is not responding. The supervisor restarts it if that lasts."
    return f"{name} has failed: {' '.join(diagnose(folder, name).split())}" if state.restarts and not state.pid else ""


async def _pods(folder: ClusterFolder, info: ClusterInfo) -> tuple[list[Json], str]:
    params = {"fieldSelector": f"spec.nodeName={info.settings.node.name}"} if info.joined else {}
    try:
        async with Api(folder.service_kubeconfig if info.joined else folder.kubeconfig) as api:
            listing = await api.request("GET", path_of("pods"), params=params, timeout=20)
    except HpkError as error:
        return [], str(error)
    return [_describe(folder, pod) for pod in listing["items"]], ""


def _describe(folder: ClusterFolder, pod: Json) -> Json:
    meta, status = pod["metadata"], pod["status"]
    record = read_job(current_folder(folder, meta["uid"]))
    job = record.job if record else None
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    reason, message = why(pod)
    if job and job.cause and job.phase in ("held", "queued"):
        reason, message = job.cause.reason, job.cause.message
    return {
        "namespace": meta["namespace"],
        "name": meta["name"],
        "phase": "Terminating" if "deletionTimestamp" in meta else status["phase"],
        "job": meta.get("annotations", {}).get(JOB_ID) or (job.id if job else ""),
        "state": job.state if job else "",
        "node": job.node if job else "",
        "expected_start": job.expected_start if job else None,
        "reason": reason,
        "message": message,
        "restarts": sum(entry["restartCount"] for entry in containers),
        "crash_looping": status["phase"] not in ("Succeeded", "Failed") and any(map(_crash_looping, containers)),
    }


def _crash_looping(container: Json) -> bool:
    """A container also counts as crash-looping in the moments when it runs between two back-offs."""
    if container["state"].get("waiting", {}).get("reason") == "CrashLoopBackOff":
        return True
    done = container["state"].get("terminated", {}).get("exitCode") == 0
    return container["restartCount"] >= 2 and not container["ready"] and not done


def _measure(roots: list[Path], skip: Path | None = None) -> Json:
    size, inodes, deadline = 0, 0, time.monotonic() + COUNTING_SECONDS
    waiting = list(map(str, roots))
    while waiting:
        with contextlib.suppress(OSError), os.scandir(waiting.pop()) as entries:
            for entry in entries:
                if time.monotonic() > deadline:
                    return {"bytes": size, "inodes": inodes, "complete": False}
                with contextlib.suppress(OSError):
                    size, inodes = size + entry.stat(follow_symlinks=False).st_blocks * 512, inodes + 1
                    if entry.is_dir(follow_symlinks=False) and entry.path != str(skip):
                        waiting.append(entry.path)
    return {"bytes": size, "inodes": inodes, "complete": True}

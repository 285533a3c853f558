"""/stats/summary: the CPU, memory and storage of the Node, its pods, and their containers and volumes."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from aiohttp import web

from hpk.backends.disk import Reader
from hpk.base.records import Json
from hpk.base.times import timestamp
from hpk.core.podspec.sources import claim_name
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.server.usage import Reading, UsageMeter, Used
from hpk.model.messages import Disk
from hpk.model.plan import Container


class Summary:
    def __init__(self, deps: Dependencies, meter: UsageMeter) -> None:
        self._deps, self._meter = deps, meter
        self._started = time.time()
        self._disks: Reader[Path, Disk] = Reader(lambda path: Disk.of(os.statvfs(path)))

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/stats/summary", self._summary)]

    async def _summary(self, request: web.Request) -> web.Response:
        """The Node's filesystem is that of the state folder. It is left out while it stalls."""
        storage = request.query.get("only_cpu_and_memory") != "true"
        used, readings = await self._meter.read_node(storage=storage)
        info, now = self._deps.info, time.time()
        node = {
            "nodeName": info.settings.node.name,
            **_figures(used, now, self._started, self._deps.backend.site.memory),
        }
        disks = await self._disks.read({"state": self._deps.folder.root, "images": info.images}) if storage else {}
        if "state" in disks:
            node["fs"] = _storage(disks["state"], now)
        if "images" in disks:
            node["runtime"] = {"imageFs": _storage(disks["images"], now)}
        return web.json_response({"node": node, "pods": [_pod(reading, storage) for reading in readings]})


def _pod(reading: Reading, storage: bool) -> Json:
    pod, details, when = reading.known.pod, reading.details, reading.time
    containers = {
        name: {"name": name, **_figures(used, when, reading.started_at(name), _limit(reading.planned(name)))}
        for name, used in reading.containers.items()
    }
    summary = {
        "podRef": {key: pod["metadata"][key] for key in ("name", "namespace", "uid")},
        "containers": list(containers.values()),
        **_figures(reading.total, when, min(map(reading.started_at, containers)), 0),
    }
    if storage:
        for key, disks in ("rootfs", details.layers), ("logs", details.logs):
            for name in containers.keys() & disks.keys():
                containers[name][key] = _storage(disks[name], when)
        volumes = [each for each in pod["spec"].get("volumes", ()) if each["name"] in details.volumes]
        summary["volume"] = [_volume(pod, each, details.volumes, when) for each in volumes if "hostPath" not in each]
        on_disk = [each for each in volumes if "emptyDir" in each and not each["emptyDir"].get("medium")]
        parts = [*details.layers.values(), *(details.volumes[each["name"]] for each in on_disk), *details.logs.values()]
        if parts:
            sums = {
                "usedBytes": sum(each.used for each in parts),
                "inodesUsed": sum(each.inodes_used for each in parts),
            }
            summary["ephemeral-storage"] = _storage(parts[0], when) | sums
    return summary


def _limit(container: Container | None) -> int:
    return (container and container.memory_limit) or 0


def _volume(pod: Json, volume: Json, disks: Mapping[str, Disk], when: float) -> Json:
    entry = {"name": volume["name"], **_storage(disks[volume["name"]], when)}
    if claim := claim_name(pod, volume):
        entry["pvcRef"] = {"name": claim, "namespace": pod["metadata"]["namespace"]}
    return entry


def _figures(used: Used, when: float, started: float, limit: int) -> Json:
    cpu = {"usageNanoCores": round(used.cores * 1e9), "usageCoreNanoSeconds": round(used.cpu_seconds * 1e9)}
    memory = dict.fromkeys(("usageBytes", "workingSetBytes", "rssBytes"), used.memory)
    if limit:
        memory["availableBytes"] = max(limit - used.memory, 0)
    now = {"time": timestamp(when)}
    return {"startTime": timestamp(started), "cpu": now | cpu, "memory": now | memory}


def _storage(disk: Disk, when: float) -> Json:
    return {
        "time": timestamp(when),
        "usedBytes": disk.used,
        "capacityBytes": disk.capacity,
        "availableBytes": disk.available,
        "inodesUsed": disk.inodes_used,
        "inodes": disk.inodes,
        "inodesFree": disk.inodes_free,
    }

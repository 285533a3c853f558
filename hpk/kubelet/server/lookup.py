"""Finds the pod and the agent that a request names. If one is missing, the error is worded as a real kubelet's."""

import asyncio
import json

from aiohttp import web

from hpk.base.tasks import now
from hpk.kubelet.dependencies import Dependencies, KnownPod
from hpk.link.client import LAST_DELAY

REDIAL_SECONDS = LAST_DELAY + 2  # After a restart of the kubelet, an agent that can reach it is back by then.


def failure(kind: type[web.HTTPError], reason: str, message: str) -> web.HTTPError:
    """An error as a Status object. Go clients read a refused upgrade as YAML, and so lose text with a colon."""
    status = {"kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": reason, "message": message}
    return kind(text=json.dumps({**status, "code": kind.status_code}), content_type="application/json")


def find_pod(deps: Dependencies, request: web.Request) -> KnownPod:
    name = request.match_info["pod"]
    known = deps.find(request.match_info["namespace"], name)
    if known is None:
        raise web.HTTPNotFound(text=f'pod "{name}" does not exist')
    return known


async def wait_for_link(deps: Dependencies, known: KnownPod, purpose: str) -> None:
    name = known.pod["metadata"]["name"]
    deadline = now() + REDIAL_SECONDS
    while not deps.links.connected(known.folder.uid):
        if known.over or known.report is None:
            raise web.HTTPBadRequest(text=f'pod "{name}" is not running')
        if now() > deadline:
            raise failure(
                web.HTTPServiceUnavailable,
                "ServiceUnavailable",
                f'{purpose} needs a link from pod "{name}" to the kubelet, and there is none: '
                f"node {known.report.node} cannot reach {deps.info.address} port {deps.info.ports.link}. "
                "Status and logs still arrive through the state folder. `hpk doctor` tests the way back",
            )
        await asyncio.sleep(0.1)

"""A successor's agent holds its allocation and does nothing else until the kubelet lets it take the pod up.

It has no link and writes no report meanwhile, since both belong to the agent that still runs the pod.
"""

import asyncio
import contextlib
import time

from hpk.base.errors import HpkError
from hpk.model.plan import Plan
from hpk.state.files import read_record
from hpk.state.layout import PodFolder

POLL = 0.25  # This is part of the gap between the pod's stop and its start.


async def stand_by(folder: PodFolder, plan: Plan, interrupted: asyncio.Event) -> Plan:
    """Returns the newest plan. It still says to stand by if its time has run out or the job is being ended."""
    while time.time() < plan.standby_until and not plan.stop:
        await asyncio.sleep(POLL)
        if interrupted.is_set():
            break
        with contextlib.suppress(OSError, HpkError):
            plan = read_record(folder.plan, Plan) or plan  # Nothing else runs that this could hold up.
    return plan

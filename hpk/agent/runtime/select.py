"""Chooses what starts a pod's containers."""

from pathlib import Path

from hpk.agent.runtime.base import Runtime
from hpk.agent.runtime.nested import NestedRuntime
from hpk.network.base import PodNetwork
from hpk.plan.model import Plan
from hpk.state.layout import PodFolder


async def open_runtime(plan: Plan, folder: PodFolder, scratch: Path, network: PodNetwork) -> Runtime:
    return NestedRuntime(plan, scratch, network)

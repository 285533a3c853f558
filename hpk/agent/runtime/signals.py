"""The former place of relay_signals, until its caller has changed."""

import asyncio
from pathlib import Path

from hpk.agent.runtime.node.scratch import relay_signals


def relay(scratch: Path) -> None:
    relay_signals(scratch, asyncio.get_running_loop())

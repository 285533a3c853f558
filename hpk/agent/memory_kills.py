"""The former place of these names, until their callers have changed."""

from hpk.agent.runtime.node.memory import memory_kills as memory_kills

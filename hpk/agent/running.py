"""The former place of these names, until their callers have changed."""

from hpk.agent.container import Running as Running

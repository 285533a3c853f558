"""The former place of these names, until their callers have changed."""

from hpk.agent.runtime.interface import NotReadyError as NotReadyError
from hpk.agent.runtime.interface import Process as Process
from hpk.agent.runtime.interface import RunningContainer as RunningContainer
from hpk.agent.runtime.interface import StartError as StartError
from hpk.agent.runtime.interface import Usage as Usage

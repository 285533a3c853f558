"""What the kubelet and the runner on a node of a pool tell each other. Each record replaces the last of its kind."""

from dataclasses import field

from hpk.base.frozen import frozen

FORKED = ".p"  # The id of a pod that is no step is its pool's job id, this, and its ticket.


@frozen
class Order:
    """One launch of a pod. The command is left out once the runner has it, so an order without one starts nothing."""

    key: str  # the name of the pod's folder
    ticket: str
    step: bool = False  # whether the command is an srun
    command: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)
    forker: str = ""  # the script of a forker that may start the pod in place of the command
    signal: int = 0  # to send once


@frozen
class Orders:
    revision: int
    orders: tuple[Order, ...] = ()


@frozen
class Ending:
    """No process of a launch is left. The runner says what it found, since another host may see the files late."""

    ticket: str
    holder: str = ""  # the id in the pod's lock
    exited: bool = False  # whether the pod's script has left its exit status
    output: str = ""  # the end of the output, if the pod has no holder
    setback: str = ""  # why the runner itself could not start the pod, which says nothing about the pod


@frozen
class RunnerReport:
    sequence: int  # from the clock, so that it also grows across a restart of the runner
    taken: tuple[str, ...] = ()  # the tickets of the launches that are under way
    ended: tuple[Ending, ...] = ()  # each stays until its order has gone
    idle: bool = False  # No pod has run on the node for as long as the pool may be idle.


def link_name(pool: str, node: str) -> str:
    """What a runner calls itself on the link, where an agent gives its pod's UID."""
    return f"runner/{pool}/{node}"


def is_runner(name: str) -> bool:
    return name.startswith("runner/") and name.count("/") == 2

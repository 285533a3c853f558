"""Remembers whose jobs die before a container starts, and on which nodes. No I/O and no clock."""

from dataclasses import dataclass

from hpk.base.backoff import longer
from hpk.base.units import format_duration
from hpk.model.cause import Cause
from hpk.model.flags import Flags
from hpk.model.job import Start
from hpk.model.site import Site, host_set, hosts_of, join_hosts

BACKING_OFF = "JobBackOff"
FIRST_DELAY, LONGEST_DELAY = 10.0, 300.0
AVOIDED_FOR = 600.0
_STRIKES = 2  # failures in a row after which a node is avoided
_REMEMBERED = 3600.0


@dataclass
class Owner:
    name: str
    failure: str = ""
    failed_at: float = 0
    delay: float = 0
    until: float = 0  # when its next pod may try
    tried: bool = True  # A pod has been let through since the delay last grew.

    @property
    def cause(self) -> Cause:
        return Cause(
            BACKING_OFF,
            f"jobs of {self.name} end before a container starts, so its pods try one at a time, "
            f"{format_duration(int(self.delay))} apart. The last failure: {self.failure}",
        )

    def let_one_through(self, now: float) -> None:
        """The next may follow after the delay, since this one could wait in the queue for hours."""
        self.tried, self.until = True, now + self.delay


@dataclass
class _Node:
    strikes: int = 0
    failure: str = ""
    failed_at: float = 0


class Health:
    def __init__(self) -> None:
        self.owners: dict[str, Owner] = {}  # by UID, those that back off
        self._nodes: dict[str, _Node] = {}

    def note(self, start: Start, now: float) -> None:
        if not start.failure:
            self.owners.pop(start.owner, None)
            if self._strikes(start.node) >= _STRIKES and len(self.avoided(now)) > 1:
                self._nodes.clear()  # Several nodes failed and one has recovered, so the fault was hardly the nodes'.
            self._nodes.pop(start.node, None)
            return
        failure = " ".join((start.failure.message or start.failure.reason).split())
        if start.owner:
            owner = self.owners.setdefault(start.owner, Owner(start.owner_name))
            owner.failure, owner.failed_at = failure, now
            if owner.tried:  # Pods that began together and fail together count once.
                owner.tried, owner.delay = False, longer(owner.delay, FIRST_DELAY, LONGEST_DELAY)
                owner.until = now + owner.delay
        if start.node:
            self._nodes[start.node] = _Node(self._strikes(start.node) + 1, failure, now)

    def forget_old(self, now: float) -> None:
        self.owners = {uid: each for uid, each in self.owners.items() if now < each.until + _REMEMBERED}
        self._nodes = {name: each for name, each in self._nodes.items() if now < each.failed_at + _REMEMBERED}

    def avoided(self, now: float) -> dict[str, str]:
        """The last failure of each node that keeps failing."""
        return {
            name: node.failure
            for name, node in self._nodes.items()
            if node.strikes >= _STRIKES and now < node.failed_at + AVOIDED_FOR
        }

    def _strikes(self, node: str) -> int:
        return self._nodes[node].strikes if node in self._nodes else 0


def steered(flags: Flags, avoided: frozenset[str], site: Site, nodes: int) -> Flags:
    """The flags with those nodes excluded, unless the job asks for them or its partition would have too few left.

    Whether the rest can hold the job in other ways is for Slurm to say. If not, the job is submitted as it was.
    """
    if not avoided or "nodefile" in flags or any("/" in (flags.get(name) or "") for name in ("nodelist", "exclude")):
        return flags
    try:
        wanted, unwanted = (host_set(flags.get(name) or "") for name in ("nodelist", "exclude"))
        offered = hosts_of(kind for each in site.chosen(flags.get("partition")) for kind in each.kinds) - unwanted
    except ValueError:
        return flags
    excluded = (avoided & offered) - wanted
    if not excluded or len(offered - excluded) < nodes:
        return flags
    return flags | {"exclude": join_hosts(unwanted | excluded)}

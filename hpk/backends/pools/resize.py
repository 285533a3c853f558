"""Changes what a running pod has booked in its pool."""

from dataclasses import replace

from hpk.backends.ledger import Entry, Ledger
from hpk.core.request.resize import DEFERRED, INFEASIBLE, too_large
from hpk.slurm.allocation import Allocation, Need, left_of


def rebook(ledger: Ledger, entry: Entry, need: Need, allocation: Allocation) -> None:
    """Raises RefusedError: Infeasible if the pool's part of the node is too small, and Deferred if it is too full."""
    (booking,) = entry.record.bookings
    others = (
        each
        for step in ledger.booked.get(entry.record.pool, {}).values()
        if step is not entry
        for each in step.record.bookings
    )
    for reason, nodes in (INFEASIBLE, allocation.nodes), (DEFERRED, left_of(allocation.nodes, others)):
        room = next((node for node in nodes if node.node == booking.node), booking)
        if need.millicores > max(room.millicores, booking.millicores):
            raise too_large("pool", "cpu", need.millicores, room.millicores, reason)
        if need.memory > max(room.memory, booking.memory):
            raise too_large("pool", "memory", need.memory, room.memory, reason)
    resized = replace(booking, millicores=need.millicores, memory=need.memory)
    ledger.update(entry, replace(entry.record, bookings=(resized,)))

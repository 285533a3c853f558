"""A second record of the pods' addresses, so that a restart need not wait for a pod whose plan cannot be read."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path

from hpk.base.frozen import frozen
from hpk.base.records import BadRecordError
from hpk.base.threads import in_thread
from hpk.kubelet.network.directory import Members
from hpk.state.files import read_record, write_record

log = logging.getLogger(__name__)

WRITE_PAUSE = 1


@frozen
class _Book:
    addresses: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by UID


async def keep(path: Path, members: Members) -> None:
    while await members.assigned.wait():
        members.assigned.clear()
        try:
            await in_thread(write_record, path, _Book(members.addresses()))
        except OSError as error:
            log.warning("cannot record the pods' addresses: %s", error)
        await asyncio.sleep(WRITE_PAUSE)


async def reserve(path: Path, members: Members, unread: Mapping[str, str]) -> None:
    """Keep these pods' addresses from others. `unread` has, by UID, the address in the pod's status, if any."""
    try:
        book = (await in_thread(read_record, path, _Book) if unread else None) or _Book()
    except (BadRecordError, OSError) as error:
        log.warning("%s", error)
        book = _Book()
    known = {uid: book.addresses.get(uid) or ((shown,) if shown else ()) for uid, shown in unread.items()}
    for uid, ips in known.items():
        if ips:
            members.adopt(uid, ips)
    if not all(known.values()):
        members.skip_ahead()

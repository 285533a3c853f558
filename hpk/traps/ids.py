"""The kernel's rules for changing a thread's user and group ids, as pure functions. See credentials(7)."""

import errno
import os
from collections.abc import Sequence
from typing import NamedTuple

UNCHANGED = 0xFFFFFFFF


class Four(NamedTuple):
    real: int
    effective: int
    saved: int
    files: int

    @property
    def agree(self) -> bool:
        return len(set(self)) == 1


class Ids(NamedTuple):
    user: Four
    group: Four

    @classmethod
    def of(cls, uid: int, gid: int) -> "Ids":
        return cls(Four(uid, uid, uid, uid), Four(gid, gid, gid, gid))

    def named_by(self, call: str) -> Four:
        return self.user if call.endswith("uid") else self.group

    def after(self, call: str, arguments: Sequence[int], *, privileged: bool) -> "Ids":
        """Carry out a call such as setresuid. Raises OSError where the kernel would refuse it."""
        four = _RULES[call[3:-3]](self.named_by(call), [each & UNCHANGED for each in arguments], privileged)
        return self._replace(user=four) if call.endswith("uid") else self._replace(group=four)

    def after_exec(self) -> "Ids":
        return Ids(*(four._replace(saved=four.effective, files=four.effective) for four in self))


def _set(old: Four, arguments: Sequence[int], privileged: bool) -> Four:
    new = arguments[0]
    if new == UNCHANGED:
        raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
    _require(privileged or new in (old.real, old.saved))
    return Four(new, new, new, new) if privileged else old._replace(effective=new, files=new)


def _set_real_and_effective(old: Four, arguments: Sequence[int], privileged: bool) -> Four:
    real, effective = _filled(arguments, old[:2])
    _require(privileged or (real in old[:2] and effective in old[:3]))
    saves = arguments[0] != UNCHANGED or arguments[1] not in (UNCHANGED, old.real)
    return Four(real, effective, effective if saves else old.saved, effective)


def _set_three(old: Four, arguments: Sequence[int], privileged: bool) -> Four:
    real, effective, saved = _filled(arguments, old[:3])
    _require(privileged or {real, effective, saved} <= set(old[:3]))
    return Four(real, effective, saved, effective)


def _set_for_files(old: Four, arguments: Sequence[int], privileged: bool) -> Four:
    """This call never fails."""
    new = arguments[0]
    return old._replace(files=new) if new != UNCHANGED and (privileged or new in old) else old


_RULES = {"": _set, "re": _set_real_and_effective, "res": _set_three, "fs": _set_for_files}


def _filled(arguments: Sequence[int], old: Sequence[int]) -> list[int]:
    return [kept if new == UNCHANGED else new for new, kept in zip(arguments, old, strict=False)]


def _require(allowed: bool) -> None:
    if not allowed:
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

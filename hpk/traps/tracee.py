"""Keeps the ids of one traced thread, for as long as they differ from the one pair that its namespace maps.

The thread stops at each of its calls meanwhile, and those that get or set ids are answered from here. That is usually
brief. Once it has given up root for good, it is made to enter a new user namespace that maps the ids that it chose, and
the kernel has the right answers by itself. The kernel refuses that to a process with several threads, which gets
another try after a fork or an exec, and to one in a chroot. A thread that runs on for long without it gets a filter,
so that only its calls for ids stop it.
"""

import contextlib
import ctypes
import errno
import struct
from collections.abc import Generator, Iterator
from typing import TypeVar

from hpk.base import libc, user_namespaces
from hpk.traps import filters, numbers, threads, users
from hpk.traps.ids import Ids
from hpk.traps.registers import Registers

T = TypeVar("T")
Steps = Generator[None, None, T]  # Each yield lets the thread run to its next entry to a call, or exit from one.

MOST_STOPS = 2000  # calls, before a thread gets a filter
_GETSIGMASK, _SETSIGMASK = 0x420A, 0x420B
_PR_SET_SECCOMP, _PR_GET_SECUREBITS, _PR_SET_NO_NEW_PRIVS = 22, 27, 38
_KEEPS_CAPABILITIES = 1 << 2 | 1 << 4  # SECBIT_NO_SETUID_FIXUP and SECBIT_KEEP_CAPS
_NO_CAPABILITIES = struct.pack("I28x", 0x20080522)  # capset's header, and 8 bytes on, its data
_RED_ZONE = 128  # A program may keep data this far below its stack pointer.


class Tracee:
    def __init__(self, thread: int) -> None:
        self.thread = thread
        self.for_signals = False  # It is traced until its next exec. See tracer.py.
        self.for_good = False  # It has a filter under which some calls would fail without a tracer.
        self.in_call = False  # Its next stop for a call will be an exit.
        self.awaited = False  # It is about to repeat a call that sets its ids.
        self._ids: Ids | None = None  # None while the kernel's are right
        self._keeps_capabilities = False  # although it has left root
        self._has_filter = False  # for the calls that get ids
        self._may_settle = False  # Something has changed since it last tried to enter a namespace.
        self._stops = 0
        self._steps: Steps[None] | None = None

    @property
    def stops_at_calls(self) -> bool:
        return bool(self._steps or self.awaited or (self._ids and (self._may_settle or not self._has_filter)))

    def child(self, thread: int) -> "Tracee":
        child = Tracee(thread)
        child.for_signals, child.for_good, child._has_filter = self.for_signals, self.for_good, self._has_filter
        child._ids, child._keeps_capabilities = self._ids, self._keeps_capabilities
        child._may_settle = self._is_final()
        return child

    def executed(self) -> None:
        self.for_signals, self._keeps_capabilities, self._stops = False, False, 0
        if self._ids:
            self._remember(self._ids.after_exec())
        self._may_settle = bool(self._ids and self._ids.user.agree and self._ids.group.agree)

    def call_stopped(self) -> None:
        """Take a stop at the entry to a call, or at the exit."""
        self.in_call = not self.in_call
        if self.in_call and not self._steps:
            self._steps = self._enter()
        self._advance()

    def filter_stopped(self) -> None:
        """Take a filter's stop, which follows that for the entry if the thread stops at calls."""
        if not self.in_call:
            self.call_stopped()

    def _advance(self) -> None:
        steps, self._steps = self._steps, None
        if steps:
            with contextlib.suppress(StopIteration):
                next(steps)
                self._steps = steps

    def _enter(self) -> Steps[None]:
        call = Registers(self.thread)
        self._stops += 1
        if self._may_settle:
            self._may_settle = False
            yield from self._settle(call)
        # A sandbox of its own might kill it for the calls that add a filter, so hpk's must come first.
        sandboxing = call.name == "seccomp" or (call.name == "prctl" and call.arguments[0] == _PR_SET_SECCOMP)
        if self._ids and not self._has_filter and (sandboxing or self._stops == MOST_STOPS):
            yield from self._add_filter(call)
        if call.name in numbers.SETTERS and (ids := self._ids or users.kernel_ids(self.thread)):
            self.awaited = False
            result = yield from self._set(call, ids)
        elif call.name in numbers.GETTERS and self._ids:
            result = self._get(call, self._ids)
        elif call.name == "setns" and users.must_not_join(self.thread, *call.arguments[:2]):
            result = -errno.EINVAL
        else:
            return
        call.call_instead("getpid")  # A call that is skipped has the number -1, which a sandbox may not allow.
        yield
        call.finish(result)

    def _get(self, call: Registers, ids: Ids) -> int:
        four = ids.named_by(call.name)
        if not call.name.startswith("getres"):
            return four.effective if call.name.startswith("gete") else four.real
        try:
            for address, value in zip(call.arguments, four[:3], strict=False):
                threads.write_memory(self.thread, address, struct.pack("I", value))
        except OSError:
            return -errno.EFAULT
        return 0

    def _set(self, call: Registers, old: Ids) -> Steps[int]:
        as_root = old.user.effective == 0 or self._keeps_capabilities
        try:
            privileged = as_root and users.has_capability_for(self.thread, call.name)
            new = old.after(call.name, call.arguments, privileged=privileged)
        except OSError as error:
            return -(error.errno or errno.EPERM)
        if 0 in old.user and 0 not in new.user:
            bits = yield from self._make_call(call, "prctl", _PR_GET_SECUREBITS)
            self._keeps_capabilities = bool(max(bits, 0) & _KEEPS_CAPABILITIES)
        self._remember(new)
        self._may_settle = self._is_final()
        return old.named_by(call.name).files if call.name.startswith("setfs") else 0

    def _remember(self, ids: Ids) -> None:
        self._ids = None if ids == users.kernel_ids(self.thread) else ids

    def _is_final(self) -> bool:
        """Say whether it has one uid and one gid, and no way to get others."""
        ids = self._ids
        return bool(ids and ids.user.agree and ids.group.agree and ids.user.real and not self._keeps_capabilities)

    def _settle(self, call: Registers) -> Steps[None]:
        """Give it a user namespace that makes its ids true, if the kernel allows that."""
        old, new = users.kernel_ids(self.thread), self._ids
        if not (old and new):
            return
        with open(f"/proc/{self.thread}/ns/user", "rb") as parent:
            if (yield from self._make_call(call, "unshare", libc.CLONE_NEWUSER)):
                return
            inside, outside = (new.user.real, new.group.real), (old.user.real, old.group.real)
            user_namespaces.map_from(parent.fileno(), self.thread, inside, outside)
            self._ids = None
            if new.user.real:
                with self._on_stack(call, _NO_CAPABILITIES) as address:
                    yield from self._make_call(call, "capset", address, address + 8)

    def _add_filter(self, call: Registers) -> Steps[None]:
        code = filters.program(numbers.machine(), numbers.GETTERS, filters.TRACE)
        with self._on_stack(call, code + bytes(16)) as address:
            header = address + len(code)
            threads.write_memory(self.thread, header, struct.pack(call.word * 2, len(code) // 8, address))
            yield from self._make_call(call, "prctl", _PR_SET_NO_NEW_PRIVS, 1)
            if not (yield from self._make_call(call, "seccomp", filters.SET_MODE_FILTER, filters.SPEC_ALLOW, header)):
                self._has_filter = self.for_good = True

    def _make_call(self, call: Registers, name: str, *arguments: int) -> Steps[int]:
        """Have the thread make another call first. It is at the entry to its own before and after."""
        with self._signals_blocked():
            call.call_instead(name, *arguments)
            yield
            result = Registers(self.thread).result
            call.repeat()
            yield
        return result

    @contextlib.contextmanager
    def _signals_blocked(self) -> Iterator[None]:
        """A handler would make calls of its own between two steps."""
        mask, full = ctypes.c_uint64(), ctypes.c_uint64(2**64 - 1)
        threads.ptrace(_GETSIGMASK, self.thread, ctypes.addressof(mask), address=8)
        threads.ptrace(_SETSIGMASK, self.thread, ctypes.addressof(full), address=8)
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                threads.ptrace(_SETSIGMASK, self.thread, ctypes.addressof(mask), address=8)

    @contextlib.contextmanager
    def _on_stack(self, call: Registers, data: bytes) -> Iterator[int]:
        """What was there is put back, since a small stack such as a goroutine's may end sooner."""
        address = (call.stack - _RED_ZONE - len(data)) & ~15
        before = threads.read_memory(self.thread, address, len(data))
        threads.write_memory(self.thread, address, data)
        yield address
        threads.write_memory(self.thread, address, before)

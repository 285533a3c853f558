"""Starts a program with every signal at its default, as a container's first process expects.

glibc's posix_spawn leaves its own two signals ignored unless it is told otherwise, and os.posix_spawn cannot name them.
"""

import contextlib
import ctypes
import os
import signal
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

Argv = Sequence[str | Path]

# Slurm signals every process of a job, and a helper must last while the containers shut down.
_JOB_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_SET_DEFAULTS, _SET_MASK, _SET_SESSION = 0x04, 0x08, 0x80
_Opaque = ctypes.c_uint64 * 64  # more than any of libc's structures here
_libc = ctypes.CDLL(None)


def spawn(argv: Argv, stdio: Sequence[int], env: Mapping[str, str], *, shielded: bool = False) -> int:
    """Start a program in a session of its own. A `shielded` one does not hear the signals that end a job."""
    actions, attributes, pid = _Opaque(), _Opaque(), ctypes.c_int()
    defaults: Iterable[int] = range(1, signal.NSIG)
    with contextlib.ExitStack() as stack:
        _check(_libc.posix_spawn_file_actions_init(actions))
        stack.callback(_libc.posix_spawn_file_actions_destroy, actions)
        _check(_libc.posix_spawnattr_init(attributes))
        stack.callback(_libc.posix_spawnattr_destroy, attributes)
        for target, source in enumerate(stdio):
            _check(_libc.posix_spawn_file_actions_adddup2(actions, source, target))
        if _libc.posix_spawnattr_setflags(attributes, _SET_DEFAULTS | _SET_MASK | _SET_SESSION):  # before glibc 2.26
            _check(_libc.posix_spawnattr_setflags(attributes, _SET_DEFAULTS | _SET_MASK))
            argv, defaults = ("setsid", *argv), signal.valid_signals()
        _check(_libc.posix_spawnattr_setsigdefault(attributes, _set_of(defaults)))
        _check(_libc.posix_spawnattr_setsigmask(attributes, _set_of(_JOB_SIGNALS if shielded else ())))
        words, variables = _strings(argv), _strings(f"{name}={value}" for name, value in env.items())
        _check(_libc.posix_spawnp(ctypes.byref(pid), words[0], actions, attributes, words, variables), str(argv[0]))
    return pid.value


def _set_of(numbers: Iterable[int]) -> "ctypes.Array[ctypes.c_uint64]":
    return _Opaque(sum(1 << (number - 1) for number in numbers if number not in (signal.SIGKILL, signal.SIGSTOP)))


def _strings(items: Iterable[str | Path]) -> "ctypes.Array[ctypes.c_char_p]":
    encoded = [os.fsencode(item) for item in items]
    if any(b"\0" in item for item in encoded):
        raise ValueError("embedded null byte")
    return (ctypes.c_char_p * (len(encoded) + 1))(*encoded)


def _check(code: int, *name: str) -> None:
    if code:
        raise OSError(code, os.strerror(code), *name)

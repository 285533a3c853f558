"""hpk's tables of system calls against libseccomp's, since no test runs on Arm."""

import ctypes

import pytest

from hpk.base import libc
from hpk.etcd import guard
from hpk.tools.paths import Tools
from hpk.traps import numbers
from tests.e2e.test_image_store import tools

__all__ = ["tools"]


@pytest.mark.parametrize("machine", numbers.MACHINES)
def test_each_number_is_the_kernels(tools: Tools, machine: str) -> None:
    resolve = ctypes.CDLL(str(tools.prefix / "lib/libseccomp.so.2")).seccomp_syscall_resolve_num_arch
    resolve.restype = ctypes.c_char_p
    tables = numbers.MACHINES[machine].tables
    calls = [(table.arch, name, number) for table in tables for name, number in table.numbers.items()]
    native = {
        "kcmp": numbers.MACHINES[machine].kcmp,
        "memfd_create": libc._MEMFD_CREATE[machine],
        "fallocate": guard._FALLOCATE[machine],
    }
    for arch, name, number in calls + [(tables[0].arch, *call) for call in native.items()]:
        assert resolve(ctypes.c_uint32(arch), number).decode().removeprefix("rt_").removesuffix("32") == name

"""Run as root on a lab's node: starts its slurmd again, under a filter that refuses user namespaces to every job.

The sysctl that a site would use belongs to the whole machine.
"""

import ctypes
import errno
import glob
import os
import signal
import time
from pathlib import Path

ALLOW, ERRNO, MASKED_EQUAL, NO_NEW_PRIVILEGES, CLONE_NEWUSER = 0x7FFF0000, 0x50000, 7, 3, 0x10000000


class Comparison(ctypes.Structure):
    _fields_ = [("argument", ctypes.c_uint), ("how", ctypes.c_int), ("mask", ctypes.c_uint64), ("is", ctypes.c_uint64)]


pid = int(Path("/run/slurmd.pid").read_text())
os.kill(pid, signal.SIGTERM)
while Path(f"/proc/{pid}/exe").exists():
    time.sleep(0.05)

seccomp = ctypes.CDLL(glob.glob("/opt/hpk/tools/*/lib/libseccomp.so.2")[0])
seccomp.seccomp_init.restype = ctypes.c_void_p
rules = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
seccomp.seccomp_attr_set(rules, NO_NEW_PRIVILEGES, 0)  # so that setuid programs still work
new_user = ctypes.byref(Comparison(0, MASKED_EQUAL, CLONE_NEWUSER, CLONE_NEWUSER))
for call, error, count in ((b"unshare", errno.ENOSPC, 1), (b"clone", errno.ENOSPC, 1), (b"clone3", errno.ENOSYS, 0)):
    number = seccomp.seccomp_syscall_resolve_name(call)
    assert seccomp.seccomp_rule_add_array(rules, ERRNO | error, number, count, new_user) == 0
assert seccomp.seccomp_load(rules) == 0
os.execvp("slurmd", ["slurmd"])

"""The numbers of the system calls that hpk traps or makes in other processes, for each kind of machine."""

import os

from hpk.base.frozen import frozen

# A 32-bit x86 program may make its socket calls through socketcall(2), whose first argument is one of these.
SOCKETCALLS = {3: "connect", 4: "listen", 5: "accept", 6: "getsockname", 7: "getpeername", 18: "accept4"}
SOCKET_CALLS = frozenset({*SOCKETCALLS.values(), "socketcall", "sigaction"})
SETTERS = frozenset(f"set{which}{kind}id" for which in ("", "re", "res", "fs") for kind in "ug")
GETTERS = frozenset(f"get{which}{kind}id" for which in ("", "e", "res") for kind in "ug")
USER_CALLS = SETTERS | {"setns"}
X32_BIT = 0x40000000
TCP_CLOSE = 7  # the state of a socket that has not begun to connect
IO_URING_SETUP = 425  # on every architecture
ERESTARTSYS, ERESTARTNOINTR = 512, 513  # The kernel turns the first into a restart or EINTR, as a handler's flags say.


class Table:
    """The calls of one instruction set. `arch` is its AUDIT_ARCH, and `calls` has pairs of a name and a number."""

    def __init__(self, arch: int, calls: str) -> None:
        self.arch = arch
        self.numbers = {name: int(number) for name, number in (call.split("=") for call in calls.split())}
        self.names = {number: name for name, number in self.numbers.items()}


X86_64 = Table(
    0xC000003E,
    """connect=42 accept=43 listen=50 getsockname=51 getpeername=52 accept4=288 sigaction=13
    setuid=105 setgid=106 setreuid=113 setregid=114 setresuid=117 setresgid=119 setfsuid=122 setfsgid=123
    getuid=102 getgid=104 geteuid=107 getegid=108 getresuid=118 getresgid=120
    getpid=39 capset=126 prctl=157 unshare=272 setns=308 seccomp=317""",
)
I386 = Table(  # Its calls for ids are those that take 32 bits.
    0x40000003,
    """connect=362 listen=363 accept4=364 getsockname=367 getpeername=368 socketcall=102
    setuid=213 setgid=214 setreuid=203 setregid=204 setresuid=208 setresgid=210 setfsuid=215 setfsgid=216
    getuid=199 getgid=200 geteuid=201 getegid=202 getresuid=209 getresgid=211
    getpid=20 capset=185 prctl=172 unshare=310 seccomp=354""",
)
ARM64 = Table(
    0xC00000B7,
    """listen=201 accept=202 connect=203 getsockname=204 getpeername=205 accept4=242
    setuid=146 setgid=144 setreuid=145 setregid=143 setresuid=147 setresgid=149 setfsuid=151 setfsgid=152
    getuid=174 getgid=176 geteuid=175 getegid=177 getresuid=148 getresgid=150
    getpid=172 capset=91 prctl=167 unshare=97 setns=268 seccomp=277""",
)
ARM = Table(0x40000028, "connect=283 listen=284 accept=285 getsockname=286 getpeername=287 accept4=366")


@frozen
class Machine:
    tables: tuple[Table, ...]  # the native one first
    kcmp: int

    def name_of(self, arch: int, number: int) -> str:
        return next(table for table in self.tables if table.arch == arch).names[number & ~X32_BIT]


MACHINES = {"x86_64": Machine((X86_64, I386), 312), "aarch64": Machine((ARM64, ARM), 272)}
_NAME = os.uname().machine


def machine() -> Machine:
    if _NAME not in MACHINES:
        raise OSError(f"hpk has no table of system calls for {_NAME}")
    return MACHINES[_NAME]

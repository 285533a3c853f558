import errno
import signal
import struct

import pytest

from hpk.traps import filters, numbers

ALLOW, NOTIFY, OWN_SIGACTION = 0x7FFF0000, 0x7FC00000, 0x7F00_0010_1000
TRAPPED = numbers.SOCKET_CALLS | numbers.USER_CALLS


def verdict(machine, arch, number, *arguments, pointer=0x5500_4000_0000):
    """Run the filter as the kernel would."""
    data = struct.pack("IIQ6Q", number, arch, pointer, *arguments, *[0] * (6 - len(arguments)))
    code = list(
        struct.iter_unpack("HBBI", filters.program(numbers.MACHINES[machine], TRAPPED, NOTIFY, [0, OWN_SIGACTION]))
    )
    place = held = 0
    while True:
        operation, if_true, if_false, value = code[place]
        place += 1
        match operation:
            case 0x06:
                return value
            case 0x20:
                (held,) = struct.unpack_from("I", data, value)
            case 0x54 | 0x14:
                held = held & value if operation == 0x54 else (held - value) % 2**32
            case _:
                place += if_true if {0x15: held == value, 0x35: held >= value}[operation] else if_false


@pytest.mark.parametrize("machine", numbers.MACHINES)
def test_filter_traps_socket_calls_and_changes_of_ids_and_no_others(machine):
    for table in numbers.MACHINES[machine].tables:
        arch, plain = table.arch, TRAPPED - {"sigaction", "socketcall"}
        expected = {number: NOTIFY for number, name in table.names.items() if name in plain}
        expected[numbers.IO_URING_SETUP] = 0x50000 | errno.ENOSYS
        assert {
            number: found for number in range(500) if (found := verdict(machine, arch, number)) != ALLOW
        } == expected


def test_filter_looks_at_arguments():
    native, i386 = numbers.X86_64.arch, numbers.I386.arch
    assert [call for call in range(21) if verdict("x86_64", i386, 102, call) == NOTIFY] == list(numbers.SOCKETCALLS)
    assert verdict("x86_64", native, 42 | numbers.X32_BIT) == NOTIFY
    assert verdict("x86_64", native, 13, signal.SIGALRM, 1 << 32) == NOTIFY
    assert verdict("x86_64", native, 13, signal.SIGALRM, 0) == ALLOW
    assert verdict("x86_64", native, 13, signal.SIGINT, 8) == ALLOW
    for distance in (-0x2000, 0x100):
        assert verdict("x86_64", native, 13, signal.SIGALRM, 8, pointer=OWN_SIGACTION + distance) == ALLOW

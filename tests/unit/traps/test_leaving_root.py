"""Real processes change their ids under the real filter and tracer, in a user namespace that maps one."""

import errno
import platform
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.traps.ids import UNCHANGED, Four, Ids
from hpk.traps.numbers import SETTERS
from tests.unit.traps.programs import PROGRAMS

HERE = Path(__file__).parent
# setgid32(6), setuid32(5), and then exit(10 * getuid32() + getgid32())
I386 = """
.globl _start
_start: mov $214, %eax; mov $6, %ebx; int $0x80
        mov $213, %eax; mov $5, %ebx; int $0x80
        mov $199, %eax; int $0x80; imul $10, %eax, %ebx
        mov $200, %eax; int $0x80; add %eax, %ebx
        mov $1, %eax; int $0x80
"""


def as_root(mode, *command):
    rig = ["unshare", "-Ur", "--pid", "--fork", "--kill-child", "--mount-proc", sys.executable, HERE / "rig.py", mode]
    return subprocess.run([*rig, *command], capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize("mode", ["listener", "traced"])
def test_programs_see_the_ids_that_they_set(mode):
    done = as_root(mode, sys.executable, "-IS", HERE / "programs.py", mode)
    assert done.stdout.splitlines() == [f"{program.__name__} 0" for program in PROGRAMS], done.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the program is for x86")
def test_a_32_bit_program_leaves_root(tmp_path):
    compiler = ["gcc", "-m32", "-nostdlib", "-static", "-xassembler", "-", "-o", tmp_path / "old"]
    subprocess.run(compiler, input=I386, text=True, check=True)
    assert as_root("listener", tmp_path / "old").returncode == 56


@pytest.mark.parametrize(
    ("before", "call", "arguments", "privileged", "after"),
    [
        ((0, 0, 0), "setuid", [5], True, (5, 5, 5)),
        ((5, 6, 7), "setuid", [7], False, (5, 7, 7)),
        ((5, 6, 7), "setuid", [6], False, errno.EPERM),
        ((0, 0, 0), "setuid", [-1], True, errno.EINVAL),
        ((0, 0, 0), "setreuid", [-1, 5], True, (0, 5, 5)),
        ((5, 6, 7), "setreuid", [-1, 5], False, (5, 5, 7)),
        ((5, 6, 7), "setreuid", [6, 5], False, (6, 5, 5)),
        ((5, 6, 7), "setreuid", [7, -1], False, errno.EPERM),
        ((5, 6, 7), "setresuid", [7, -1, 5], False, (7, 6, 5)),
        ((5, 6, 7), "setresuid", [-1, 0, -1], False, errno.EPERM),
    ],
)
def test_the_rules_are_the_kernels(before, call, arguments, privileged, after):
    ids = Ids.of(0, 0)._replace(user=Four(*before, before[1]))
    try:
        assert ids.after(call, arguments, privileged=privileged) == ids._replace(user=Four(*after, after[1]))
    except OSError as error:
        assert error.errno == after


@given(st.lists(st.tuples(st.sampled_from(sorted(SETTERS)), st.tuples(*[st.sampled_from([0, 1, 2, UNCHANGED])] * 3))))
def test_no_calls_give_an_unprivileged_thread_a_new_id(calls):
    ids = Ids(Four(1, 2, 2, 2), Four(2, 1, 1, 1))
    for call, arguments in calls:
        try:
            ids = ids.after(call, arguments, privileged=False)
        except OSError:
            continue
        assert {*ids.user, *ids.group, *ids.after_exec().user} <= {1, 2}

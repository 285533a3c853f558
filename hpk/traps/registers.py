"""The registers of a traced thread that has stopped, in terms of the system call that it is making."""

import ctypes
import struct

from hpk.base.frozen import frozen
from hpk.traps import numbers
from hpk.traps.threads import ptrace

_GETREGSET, _SETREGSET = 0x4204, 0x4205
_GENERAL, _ARM_SYSTEM_CALL = 1, 0x404
_LARGEST = 512


@frozen
class _Layout:
    table: numbers.Table
    word: str  # as a format for struct
    number: int  # This and the next four are places in the set of registers.
    result: int
    arguments: tuple[int, ...]
    counter: int
    stack: int
    instruction: int  # the length of the one that makes a call


# The size of the set tells the instruction set.
_LAYOUTS = {
    216: _Layout(numbers.X86_64, "q", 15, 10, (14, 13, 12, 7, 9), 16, 19, 2),
    68: _Layout(numbers.I386, "i", 11, 6, (0, 1, 2, 3, 4), 12, 15, 2),
    272: _Layout(numbers.ARM64, "q", 8, 0, (0, 1, 2, 3, 4), 32, 31, 4),
}


class Registers:
    """A copy, taken when this is made. Each method that changes the thread's starts from the copy."""

    def __init__(self, thread: int) -> None:
        self._thread = thread
        buffer = ctypes.create_string_buffer(_LARGEST)
        if (size := self._transfer(_GETREGSET, _GENERAL, buffer)) not in _LAYOUTS:
            raise OSError(f"thread {thread} has an unknown instruction set")
        layout = self._layout = _LAYOUTS[size]
        self.table, self.word = layout.table, layout.word.upper()
        count = size // struct.calcsize(self.word)
        signed, self._words = (struct.unpack_from(f"{count}{kind}", buffer) for kind in (layout.word, self.word))
        self.name = layout.table.names.get(signed[layout.number] & ~numbers.X32_BIT, "")
        self.arguments: list[int] = [self._words[place] for place in layout.arguments]
        self.result: int = signed[layout.result]
        self.stack: int = self._words[layout.stack]

    def call_instead(self, name: str, *arguments: int) -> None:
        """At the entry to a call, make it another."""
        layout, number = self._layout, self.table.numbers[name]
        self._store(dict(zip(layout.arguments, (*arguments, 0, 0, 0, 0, 0), strict=False)) | {layout.number: number})
        if self.table is numbers.ARM64:
            self._transfer(_SETREGSET, _ARM_SYSTEM_CALL, ctypes.c_int(number))

    def finish(self, result: int) -> None:
        """After a call, put back these registers with another result."""
        self._store({self._layout.result: result})

    def repeat(self) -> None:
        """After a call, go back to just before the one at whose entry these registers were taken."""
        layout = self._layout
        changes = {layout.counter: self._words[layout.counter] - layout.instruction}
        if self.table is not numbers.ARM64:  # x86 takes the call's number in the register that gets its result.
            changes[layout.result] = self._words[layout.number]
        self._store(changes)

    def _store(self, changes: dict[int, int]) -> None:
        modulus = 1 << 8 * struct.calcsize(self.word)
        words = [changes.get(place, word) % modulus for place, word in enumerate(self._words)]
        data = struct.pack(f"{len(words)}{self.word}", *words)
        self._transfer(_SETREGSET, _GENERAL, ctypes.create_string_buffer(data, len(data)))

    def _transfer(self, request: int, kind: int, buffer: "ctypes.Array[ctypes.c_char] | ctypes.c_int") -> int:
        vector = (ctypes.c_size_t * 2)(ctypes.addressof(buffer), ctypes.sizeof(buffer))
        ptrace(request, self._thread, ctypes.addressof(vector), address=kind)
        return int(vector[1])

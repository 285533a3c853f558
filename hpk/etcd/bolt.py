"""Reads and writes bbolt's file format, version 2, in which etcd keeps its keys.

The file is an array of pages. The first two are meta pages, of which the newer valid one names the root of a B+ tree.
That tree's values are buckets, which are trees too. etcd's own tool for this, etcdctl 3.4, cannot raise the revision of
what it restores, and a damaged file crashes it.
"""

import os
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import BinaryIO

Pair = tuple[bytes, bytes]

_PAGE = struct.Struct("=QHHI")  # its number, its kind, its count of elements, how many further pages it takes
_META = struct.Struct("=IIIIQQQQQ")  # magic, version, page size, flags, root, sequence, free list, pages, transaction
_BRANCH_ELEMENT = struct.Struct("=IIQ")  # offset from here, size of the key, child
_LEAF_ELEMENT = struct.Struct("=IIII")  # whether it is a bucket, offset from here, size of the key, size of the value
_BUCKET = struct.Struct("=QQ")  # its root, or 0 if its one page follows; a sequence number
_CHECKSUM = struct.Struct("=Q")
_BRANCH, _LEAF, _META_PAGE = 1, 2, 4
_MAGIC, _VERSION, _NO_FREE_LIST = 0xED0CDAED, 2, (1 << 64) - 1
_PAGE_SIZES = (4096, 16384, 65536)


class DamagedError(Exception):
    """Its text completes a sentence about the file, such as "is empty"."""


class Reader:
    """Every method raises DamagedError for what is not well-formed."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file.fileno()
        self._page_size, self._root, self._pages, self.transaction = self._newest_meta()
        if (size := os.fstat(self._file).st_size) < self._pages * self._page_size:
            raise DamagedError(f"is cut short, to {size} of {self._pages * self._page_size} bytes")

    def buckets(self) -> dict[bytes, Iterator[Pair]]:
        """Each bucket's pairs, in the order of their keys. They are read on demand."""
        seen: set[int] = set()
        return {name: self._bucket(value, seen) for name, value in self._tree(self._root, seen)}

    def _newest_meta(self) -> tuple[int, int, int, int]:
        """One bad meta page is a write that a crash tore, and the other then holds."""
        found = []
        for offset in (0, *_PAGE_SIZES):
            data = os.pread(self._file, _META.size + _CHECKSUM.size, offset + _PAGE.size)
            if data[_META.size :] == _checksum(data[: _META.size]):
                magic, version, size, _, root, _, _, pages, transaction = _META.unpack_from(data)
                if (magic, version) == (_MAGIC, _VERSION) and offset in (0, size):
                    found.append((size, root, pages, transaction))
        if not found:
            raise DamagedError("has no valid header" if os.fstat(self._file).st_size else "is empty")
        return max(found, key=lambda meta: meta[-1])

    def _bucket(self, value: bytes, seen: set[int]) -> Iterator[Pair]:
        if len(value) < _BUCKET.size:
            raise DamagedError("has a damaged list of buckets")
        root, _ = _BUCKET.unpack_from(value)
        return self._tree(root, seen) if root else self._elements(value[_BUCKET.size :], seen)

    def _tree(self, number: int, seen: set[int]) -> Iterator[Pair]:
        if number in seen or not 2 <= number < self._pages:
            raise DamagedError(f"has a bad reference to page {number}")
        seen.add(number)
        page = os.pread(self._file, self._page_size, number * self._page_size)
        own_number, _, _, further = _PAGE.unpack_from(page.ljust(_PAGE.size))
        if own_number != number or number + further >= self._pages:
            raise DamagedError(f"is overwritten at page {number}")
        if further:
            page += os.pread(self._file, further * self._page_size, (number + 1) * self._page_size)
        yield from self._elements(page, seen)

    def _elements(self, page: bytes, seen: set[int]) -> Iterator[Pair]:
        _, kind, count, _ = _PAGE.unpack_from(page.ljust(_PAGE.size))
        end = _PAGE.size + count * _LEAF_ELEMENT.size
        if kind not in (_BRANCH, _LEAF) or end > len(page):
            raise DamagedError("has an overwritten page")
        for at in range(_PAGE.size, end, _LEAF_ELEMENT.size):
            if kind == _BRANCH:
                yield from self._tree(_BRANCH_ELEMENT.unpack_from(page, at)[2], seen)
                continue
            _, offset, key_size, value_size = _LEAF_ELEMENT.unpack_from(page, at)
            middle = at + offset + key_size
            if not key_size or middle + value_size > len(page):
                raise DamagedError("has an overwritten page")
            yield page[at + offset : middle], page[middle : middle + value_size]


def write(file: BinaryIO, buckets: Mapping[bytes, Iterable[Pair]]) -> None:
    """Fill an empty file. Each bucket's pairs must come in the order of their keys."""
    writer = _Writer(file)
    roots = [(name, _BUCKET.pack(writer.tree(pairs), 0)) for name, pairs in sorted(buckets.items())]
    root = writer.tree(roots, of_buckets=True)
    for number in (0, 1):
        meta = _META.pack(_MAGIC, _VERSION, _PAGE_SIZES[0], 0, root, 0, _NO_FREE_LIST, writer.pages, number)
        file.seek(number * _PAGE_SIZES[0])
        file.write(_PAGE.pack(number, _META_PAGE, 0, 0) + meta + _checksum(meta))


class _Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.pages = file, 2
        file.seek(self.pages * _PAGE_SIZES[0])

    def tree(self, pairs: Iterable[Pair], *, of_buckets: bool = False) -> int:
        """Write the leaves, and then each level above them. Returns the root's number."""
        level = [self._page(_LEAF, group, of_buckets) for group in _groups(pairs)]
        while len(level) > 1:
            level = [self._page(_BRANCH, group, False) for group in _groups(level)]
        return int(level[0][1])

    def _page(self, kind: int, pairs: list[Pair], of_buckets: bool) -> Pair:
        """Returns the page's first key and its number, which are also the pairs that a branch takes."""
        elements, body = bytearray(), bytearray()
        for index, (key, value) in enumerate(pairs):
            offset = (len(pairs) - index) * _LEAF_ELEMENT.size + len(body)
            if kind == _LEAF:
                elements += _LEAF_ELEMENT.pack(of_buckets, offset, len(key), len(value))
                body += key + value
            else:
                elements += _BRANCH_ELEMENT.pack(offset, len(key), int(value))
                body += key
        number, further = self.pages, (_PAGE.size + len(elements) + len(body)) // _PAGE_SIZES[0]
        page = _PAGE.pack(number, kind, len(pairs), further) + elements + body
        self._file.write(page.ljust((further + 1) * _PAGE_SIZES[0], b"\0"))
        self.pages += further + 1
        return pairs[0][0] if pairs else b"", b"%d" % number


def _groups(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    """About a page of pairs at a time. Only a sole group has fewer than two, since bbolt panics on a branch of one."""
    full: list[Pair] = []
    group: list[Pair] = []
    size = 0
    for pair in pairs:
        group.append(pair)
        size += _LEAF_ELEMENT.size + len(pair[0]) + len(pair[1])
        if len(group) > 1 and size > 3 * _PAGE_SIZES[0] // 4:
            if full:
                yield full
            full, group, size = group, [], 0
    yield full + group


def _checksum(data: bytes) -> bytes:
    """FNV-1a, of 64 bits."""
    value = 0xCBF29CE484222325
    for byte in data:
        value = (value ^ byte) * 0x100000001B3 % (1 << 64)
    return _CHECKSUM.pack(value)

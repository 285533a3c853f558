"""Layers to one tar stream, in two passes: the first decides which entries survive, the second copies them."""

import contextlib
import io
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import IO

from hpk.base.frozen import frozen
from hpk.images import unpack
from hpk.images.errors import PullError
from hpk.images.tree import Folder, Inode, Tree


@frozen
class Layer:
    """A stretch of a file that holds a tar stream, perhaps compressed."""

    path: str
    offset: int
    size: int
    diff_id: str  # the digest of the uncompressed stream


def survey(layers: Sequence[Layer], max_size: int) -> Tree:
    tree, room = Tree(), max_size
    for layer in layers:
        tree.start_layer()
        with _open(layer, room, layer.diff_id.partition(":")[0]) as stream:
            for position, member in enumerate(stream):
                if member.issparse():
                    room -= abs(member.size)
                tree.apply(member, position)
            if stream.digest() != layer.diff_id:
                raise PullError(f"the content of layer {layer.diff_id} does not match its digest")
            room -= stream.tell()
        if room < 0:
            raise unpack.too_large()
    return tree


def write(tree: Tree, layers: Sequence[Layer], max_size: int, out: IO[bytes]) -> None:
    wanted: dict[int, dict[int, list[str]]] = defaultdict(dict)  # the paths of each entry of each layer
    inodes: dict[tuple[int, int], Inode] = {}
    for path, node in tree.walk():
        if isinstance(node, Folder):
            out.write(_header(path, tarfile.DIRTYPE, node))
        else:
            inodes[node.layer, node.position] = node
            wanted[node.layer].setdefault(node.position, []).append(path)
    for number, entries in sorted(wanted.items()):
        with _open(layers[number], max_size) as stream:
            for position, member in enumerate(stream):
                if paths := entries.pop(position, None):
                    _write_inode(inodes.pop((number, position)), paths, stream.content(member), out)
                if not entries:
                    break
    if inodes:
        raise PullError("a layer changed while it was being read")
    out.write(bytes(2 * tarfile.BLOCKSIZE))


def _write_inode(inode: Inode, paths: list[str], content: IO[bytes], out: IO[bytes]) -> None:
    out.write(_header(paths[0], inode.kind, inode, inode.size, inode.target))
    left = inode.size
    while left > 0:
        data = content.read(min(left, unpack.CHUNK))
        if not data:
            raise EOFError("it ends within a file")
        left -= out.write(data)
    out.write(bytes(-inode.size % tarfile.BLOCKSIZE))
    for path in paths[1:]:
        out.write(_header(path, tarfile.LNKTYPE, inode, target=paths[0]))


def _header(path: str, kind: bytes, node: Folder | Inode, size: int = 0, target: str = "") -> bytes:
    """Everything belongs to root, which is the one uid that a pod's user namespace maps."""
    info = tarfile.TarInfo(path)
    info.type, info.mode, info.mtime, info.size, info.linkname = kind, node.mode, node.mtime, size, target
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


@contextlib.contextmanager
def _open(layer: Layer, limit: int, algorithm: str | None = None) -> Iterator[unpack.TarStream]:
    try:
        with open(layer.path, "rb") as file:
            source = io.BufferedReader(unpack.Slice(file, layer.offset, layer.size), unpack.CHUNK // 4)
            yield unpack.TarStream(unpack.decompressed(source), limit, algorithm)
    except unpack.DAMAGE as error:
        raise PullError(f"layer {layer.diff_id} is damaged: {error}") from None

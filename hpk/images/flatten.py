"""Turns an image's layers into one tar stream, in two passes.

The first applies the layers in order to a tree in memory, which decides the entries that survive. The second copies
those. No path is ever given to the host, so `..` and links can lead nowhere but to other places in that tree.
"""

import contextlib
import io
import posixpath
import tarfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from hpk.base.frozen import frozen
from hpk.images import unpack
from hpk.images.errors import PullError
from hpk.images.pieces import Pieces, Reader

MAX_ENTRIES = 3_000_000
_MAX_PATH, _MAX_NAME, _MAX_LINKS = 4095, 255, 40
_MAX_TIME = 2**32 - 1  # squashfs keeps 32 bits
_MAX_ID, _NOBODY = 2**31 - 1, 65534
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"


@dataclass(slots=True, eq=False)
class Inode:
    """Anything but a folder. Hard links share one."""

    kind: bytes
    mode: int
    mtime: int
    size: int
    target: str
    layer: int
    position: int  # of its entry in that layer
    owner: tuple[int, int] = (0, 0)


@dataclass(slots=True, eq=False)
class Folder:
    children: "dict[str, Folder | Inode]"
    mode: int = 0o755
    mtime: int = 0
    owner: tuple[int, int] = (0, 0)


class Tree:
    def __init__(self) -> None:
        self.root = Folder({})
        self._layer = -1
        self._entries = 0
        self._fresh: dict[Folder, set[str]] = {}  # what this layer has touched, which its own whiteouts spare

    def start_layer(self) -> None:
        self._layer += 1
        self._fresh = {}

    def apply(self, member: tarfile.TarInfo, position: int) -> None:
        self._count(1 + len(member.linkname) // _MAX_NAME)
        parents, name = _split(member.name or "/")  # tarfile strips a folder's last slash, the root's too
        mode, mtime = member.mode & 0o7777, int(min(max(0, member.mtime), _MAX_TIME))
        if not name:
            if member.isdir():
                self.root.mode, self.root.mtime = mode, mtime
        elif any(part.startswith(_WHITEOUT) for part in parents):
            return  # aufs's own bookkeeping
        elif name.startswith(_WHITEOUT):
            if folder := self._folder(parents, create=name == _OPAQUE):
                self._hide(folder, list(folder.children) if name == _OPAQUE else [name.removeprefix(_WHITEOUT)])
        elif folder := self._folder(parents, create=True):
            self._place(folder, name, member, mode, mtime, position)
        else:
            raise PullError(f"the parent of {member.name!r} is not a folder")

    def walk(self) -> Iterator[tuple[str, Folder | Inode]]:
        """Every path, each folder before what it holds. Devices are left out, since none could be opened."""
        pending = [("", self.root)]
        while pending:
            prefix, folder = pending.pop()
            for name, node in folder.children.items():
                path = prefix + name
                _check_length(path)
                self._count(len(path) // _MAX_NAME)
                if isinstance(node, Folder) or node.kind not in (tarfile.CHRTYPE, tarfile.BLKTYPE):
                    yield path, node
                if isinstance(node, Folder):
                    pending.append((f"{path}/", node))

    def _place(self, folder: Folder, name: str, member: tarfile.TarInfo, mode: int, mtime: int, position: int) -> None:
        self._fresh.setdefault(folder, set()).add(name)
        origin = self._layer, position, _owner(member)
        if member.isdir():
            old = folder.children.get(name)
            node = folder.children[name] = old if isinstance(old, Folder) else Folder({})
            node.mode, node.mtime, node.owner = mode, mtime, _owner(member)
        elif member.islnk():
            folder.children[name] = self._link_target(member)
        elif member.issym():
            _check_length(member.linkname)
            folder.children[name] = Inode(tarfile.SYMTYPE, 0o777, mtime, 0, member.linkname, *origin)
        else:
            kind, size = (member.type, 0) if member.isdev() else (tarfile.REGTYPE, member.size)
            folder.children[name] = Inode(kind, mode, mtime, size, "", *origin)

    def _link_target(self, member: tarfile.TarInfo) -> Inode:
        parents, name = _split(member.linkname)
        folder = self._folder(parents, create=False)
        target = folder.children.get(name) if folder else None
        if not isinstance(target, Inode):
            raise PullError(f"{member.name!r} is a hard link to {member.linkname!r}, which is no file of the image")
        return target

    def _hide(self, folder: Folder, names: list[str]) -> None:
        """Remove what earlier layers put at those names."""
        pending = [(folder, name) for name in names]
        while pending:
            folder, name = pending.pop()
            if name not in self._fresh.get(folder, ()):
                folder.children.pop(name, None)
            elif isinstance(node := folder.children.get(name), Folder):
                pending.extend((node, child) for child in node.children)

    def _folder(self, parts: list[str], *, create: bool) -> Folder | None:
        """Follows symbolic links as the kernel would if the tree were the root."""
        trail, pending, links = [self.root], parts[::-1], 0
        while pending:
            name, folder = pending.pop(), trail[-1]
            if name in ("", ".", ".."):
                if name == ".." and len(trail) > 1:
                    trail.pop()
                continue
            node = folder.children.get(name)
            if node is None and create:
                self._count(1)
                node = folder.children[name] = Folder({})
            if isinstance(node, Folder):
                trail.append(node)
                if create:
                    self._fresh.setdefault(folder, set()).add(name)
            elif node and node.kind == tarfile.SYMTYPE and (links := links + 1) <= _MAX_LINKS:
                pending.extend(reversed(node.target.split("/")))
                if node.target.startswith("/"):
                    del trail[1:]
            else:
                return None
        return trail[-1]

    def _count(self, entries: int) -> None:
        """Bounds memory, so a long path counts as several entries."""
        self._entries += entries
        if self._entries > MAX_ENTRIES:
            raise PullError(f"it has more than {MAX_ENTRIES:,} files")


def _owner(member: tarfile.TarInfo) -> tuple[int, int]:
    uid, gid = (number if 0 <= number <= _MAX_ID else _NOBODY for number in (member.uid, member.gid))
    return uid, gid


def _split(path: str) -> tuple[list[str], str]:
    _check_length(path)
    *parents, name = posixpath.normpath(f"/{path.lstrip('/')}")[1:].split("/")
    if any(len(part.encode(errors="surrogateescape")) > _MAX_NAME for part in (*parents, name)):
        raise PullError(f"a file's name is longer than {_MAX_NAME} bytes: {path[:80]!r}...")
    return parents, name


def _check_length(path: str) -> None:
    if not 0 < len(path) <= _MAX_PATH or "\0" in path:
        raise PullError(f"a path is empty, too long or holds a null byte: {path[:80]!r}")


@frozen
class Layer:
    """A stretch of a file that holds a tar stream, perhaps compressed."""

    path: str
    offset: int
    size: int
    diff_id: str  # the digest of the uncompressed stream
    piece_size: int = 0  # if set, the layer is a download in pieces, which `write` uses up

    @property
    def pieces(self) -> Pieces:
        return Pieces(Path(self.path), self.size, self.piece_size)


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
    last_use = {layers[number].path: number for number in sorted(wanted)}  # One file may serve several layers.
    for layer in layers:
        if layer.piece_size and layer.path not in last_use:
            layer.pieces.delete()
    for number, entries in sorted(wanted.items()):
        layer = layers[number]
        with _open(layer, max_size, consume=last_use[layer.path] == number) as stream:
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
    info = tarfile.TarInfo(path)
    info.uid, info.gid = node.owner
    info.type, info.mode, info.mtime, info.size, info.linkname = kind, node.mode, node.mtime, size, target
    return info.tobuf(tarfile.GNU_FORMAT, "utf-8")


@contextlib.contextmanager
def _open(
    layer: Layer, limit: int, algorithm: str | None = None, *, consume: bool = False
) -> Iterator[unpack.TarStream]:
    try:
        with contextlib.ExitStack() as stack:
            raw: io.RawIOBase
            if layer.piece_size:
                raw = stack.enter_context(Reader(layer.pieces, consume=consume))
            else:
                raw = unpack.Slice(stack.enter_context(open(layer.path, "rb")), layer.offset, layer.size)
            yield unpack.TarStream(unpack.decompressed(io.BufferedReader(raw, unpack.CHUNK // 4)), limit, algorithm)
        if layer.piece_size and consume:
            layer.pieces.delete()
    except unpack.DAMAGE as error:
        raise PullError(f"layer {layer.diff_id} is damaged: {error}") from None

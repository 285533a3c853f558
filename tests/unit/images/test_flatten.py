import contextlib
import gzip
import io
import tarfile
import tempfile
from pathlib import Path

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from hpk.images import flatten
from hpk.images.errors import PullError
from hpk.images.oci import digest_of
from tests.images.tiny import entry, file, folder, hardlink, symlink, tar


def flat(*layers: bytes, stored=lambda data: data, max_size: int = 2**24) -> dict[str, str]:
    """Each path, with its content, "dir", "-> target" or "= the path that it is linked to"."""
    with tempfile.TemporaryDirectory() as work:
        files = []
        for number, layer in enumerate(layers):
            size = Path(work, str(number)).write_bytes(stored(layer))
            files.append(flatten.Layer(f"{work}/{number}", 0, size, digest_of(layer)))
        out = io.BytesIO()
        flatten.write(flatten.survey(files, max_size), files, max_size, out)
    with tarfile.open(fileobj=io.BytesIO(out.getvalue())) as archive:
        marks = {tarfile.DIRTYPE: "dir", tarfile.SYMTYPE: "-> ", tarfile.LNKTYPE: "= ", tarfile.FIFOTYPE: "fifo"}
        return {
            member.name: archive.extractfile(member).read().decode("latin-1")
            if member.isreg()
            else marks[member.type] + member.linkname
            for member in archive
        }


def test_whiteouts_hide_only_earlier_layers() -> None:
    lower = tar(file("gone/deep/a"), file("back", "old"), file("d/old"), file("d/sub/old"))
    upper = tar(
        *(file(".wh.gone"), file("back", "new"), file(".wh.back"), file(".wh.absent"), file("nowhere/.wh.a")),
        *(file("d/sub/new"), file("d/.wh..wh..opq"), file("d/later"), file(".wh..wh.plnk/1")),
    )
    assert flat(lower, upper) == {"back": "new", "d": "dir", "d/sub": "dir", "d/sub/new": "", "d/later": ""}


def test_a_hard_link_keeps_content_whose_first_name_is_gone() -> None:
    lower = tar(file("a", "old"), hardlink("b", "a"), file("x", "kept"), hardlink("y", "./x"))
    upper = tar(file("a", "new"), hardlink("c", "b"), file(".wh.x"))
    assert flat(lower, upper) == {"a": "new", "b": "old", "c": "= b", "y": "kept"}


def test_paths_follow_links_within_the_image() -> None:
    lower = tar(folder("usr/lib"), symlink("lib", "usr/lib"), symlink("up", "../../.."), symlink("root", "/usr"))
    upper = tar(file("lib/a"), file("up/b"), file("root/c"), file("../../d"), file("//e"))
    assert {path for path, what in flat(lower, upper).items() if not what} == {"usr/lib/a", "b", "usr/c", "d", "e"}


def test_a_folder_replaces_a_link() -> None:
    assert flat(tar(folder("b"), symlink("a", "b")), tar(folder("a"), file("a/c"))).keys() == {"a", "b", "a/c"}


def test_devices_are_left_out_and_empty_layers_accepted() -> None:
    layer = tar(entry("null", tarfile.CHRTYPE), hardlink("void", "null"), entry("pipe", tarfile.FIFOTYPE))
    assert flat(b"", bytes(1024), layer) == {"pipe": "fifo"}


def test_a_layer_may_name_the_root_and_end_without_padding() -> None:
    assert flat(tar(folder("/"), folder("./"), file("a", "text"))[: 3 * 512 + 4]) == {"a": "text"}


def test_a_sparse_file_gets_its_holes() -> None:
    sparse = {"GNU.sparse.map": "4,2", "GNU.sparse.size": "8"}
    assert flat(tar(file("a", "hi", pax_headers=sparse), file("b", "next"))) == {"a": "\0\0\0\0hi\0\0", "b": "next"}


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_layers_may_be_compressed_in_several_frames(compress) -> None:
    layer = tar(file("a", "x" * 3_000_000), file("b", "end"))
    assert flat(layer, stored=lambda data: compress(data[:700]) + compress(data[700:]))["b"] == "end"


@pytest.mark.parametrize(
    ("layer", "complaint"),
    [
        (tar(hardlink("a", "/etc/passwd")), "no file of the image"),
        (tar(folder("d"), hardlink("d/loop", "d")), "no file of the image"),
        (tar(symlink("a", "a"), file("a/b")), "not a folder"),
        (tar(file("a"), file("a/b")), "not a folder"),
        (tar(file("a" * 256)), "longer than 255"),
        (tar(file("a/" * 3000)), "too long"),
        (tar(file("a", pax_headers={"comment": "x" * 2**21})), "too large"),
        (tar(file("a", "x" * 2000))[:1500], "damaged"),
        (tar(file("a"))[:512] + b"rubbish".ljust(512, b"!"), "damaged"),
        (tar(file("a", bytes(2**22))), "images.max_size"),
        (tar(file("a", pax_headers={"GNU.sparse.map": "0,0", "GNU.sparse.size": str(2**50)})), "images.max_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_hostile_layers_are_refused(layer: bytes, complaint: str) -> None:
    with pytest.raises(PullError, match=complaint):
        flat(layer, stored=gzip.compress, max_size=3 * 2**20)


def test_too_many_files_are_refused(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(flatten, "MAX_ENTRIES", 10)
    for hog in (file("a/" * 20 + "b"), symlink("a", "b" * 4000), file("/".join(["a" * 255] * 6))):
        with pytest.raises(PullError, match="more than 10 files"):
            flat(tar(hog))


def test_a_changed_layer_is_refused() -> None:
    with pytest.raises(PullError, match="does not match its digest"):
        flat(tar(file("a", "good")), stored=lambda data: data.replace(b"good", b"evil"))


PATHS = st.lists(st.sampled_from(["a", "b", "..", ".", "", ".wh.a", ".wh..wh..opq"]), min_size=1, max_size=3).map(
    lambda parts: "/".join(parts) or "."
)
ENTRIES = st.one_of(
    st.builds(file, PATHS),
    st.builds(folder, PATHS),
    st.builds(symlink, PATHS, PATHS),
    st.builds(hardlink, PATHS, PATHS),
)


@given(st.lists(st.lists(ENTRIES, max_size=5), max_size=3))
def test_any_layers_are_refused_or_give_a_plain_tree(layers) -> None:
    with contextlib.suppress(PullError):
        result = flat(*(tar(*entries) for entries in layers))
        for path in result:
            parent, _, name = path.rpartition("/")
            assert name not in ("", ".", "..") and (not parent or result[parent] == "dir")


@given(st.integers(0, 3000), st.binary(min_size=1, max_size=8))
def test_a_damaged_layer_raises_nothing_else(place: int, noise: bytes) -> None:
    layer = tar(file("n" * 200, "text"), symlink("é", "a"))
    with contextlib.suppress(PullError):
        flat(layer[:place] + noise + layer[place + len(noise) :])

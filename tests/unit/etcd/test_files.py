"""etcd's files and the backups: what is written reads back, and no damage passes unnoticed or as a traceback."""

import contextlib
import gzip
import os
import resource
import shutil
import tempfile
from pathlib import Path
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.base.errors import HpkError
from hpk.commands.backup import make_backup, restore
from hpk.commands.home import Home
from hpk.etcd import backups, bolt, store
from hpk.etcd.guard import check_files, quota
from hpk.etcd.health import require_intact
from hpk.state import spared
from hpk.state.layout import ClusterFolder

PAIRS = [(b"/registry/%d" % number, Random(number).randbytes(number * 7)) for number in range(300)]
HEADER = backups.Header("c1", 1.0, 7)
WAL = "member/wal/0000000000000000-0000000000000000.wal"


def revision(number: int, mark: bytes = b"") -> bytes:
    return number.to_bytes(8) + b"_" + bytes(8) + mark


def message(**fields: int | bytes) -> bytes:
    return b"".join(store._encode_field((int(name[1:]), value)) for name, value in fields.items())


def frame(record: bytes) -> bytes:
    padding = -len(record) % 8
    return (len(record) | ((0x80 | padding) << 56 if padding else 0)).to_bytes(8, "little") + record + bytes(padding)


@pytest.fixture
def folder(tmp_path: Path) -> ClusterFolder:
    """A cluster that has run. Its etcd has had an update, a deletion and a key that expires."""
    folder = ClusterFolder(tmp_path / "cluster")
    for path in (folder.pods / "uid", folder.etcd / "member/snap", folder.etcd / store.LOG):
        path.mkdir(parents=True)
    folder.id.write_text("c1")
    history = [(revision(2 + number), message(f1=key, f5=value)) for number, (key, value) in enumerate(PAIRS)]
    history += [
        (revision(400), message(f1=PAIRS[1][0], f5=b"newer")),
        (revision(401, b"t"), message(f1=PAIRS[0][0])),
        (revision(402), message(f1=b"event", f5=b"text", f6=99)),
    ]
    with (folder.etcd / store.DATABASE).open("wb") as file:
        bolt.write(file, {b"key": history, b"meta": [(b"consistent_index", (402).to_bytes(8))]})
    entries = [message(f1=2, f2=0, f3=message(f1=0, f2=1, f3=index, f4=b"change")) for index in range(1, 403)]
    (folder.etcd / WAL).write_bytes(b"".join(map(frame, [message(f1=4, f2=0), *entries])))
    return folder


@given(st.dictionaries(st.binary(min_size=1, max_size=40), st.integers(0, 9000), max_size=400), st.integers(0, 1 << 60))
def test_a_made_folder_holds_its_keys_at_newer_revisions(sizes: dict[bytes, int], after: int) -> None:
    pairs = [(key, b"v" * size) for key, size in sizes.items()]
    with tempfile.TemporaryDirectory() as place:
        store.create(data := Path(place, "etcd"), pairs, after)
        store.verify(data)
        with store.contents(data) as (newest, found):
            assert list(found) == pairs
            assert not pairs or newest == after + len(pairs)


def test_a_backup_holds_only_the_current_keys_that_do_not_expire(folder: ClusterFolder) -> None:
    path = make_backup(folder, None)
    assert dict(backups.read_pairs(path)) == dict(PAIRS[1:]) | {PAIRS[1][0]: b"newer"}
    assert backups.read_header(path).revision == 402
    assert path.stat().st_mode & 0o777 == 0o600


def overwrite(path: Path, at: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(at)
        file.write(data)


DAMAGE = {
    "removed": shutil.rmtree,
    "emptied": lambda data: shutil.rmtree(data / "member"),
    "a file": lambda data: (shutil.rmtree(data), data.touch()),
    "no database": lambda data: (data / store.DATABASE).unlink(),
    "empty database": lambda data: os.truncate(data / store.DATABASE, 0),
    "short database": lambda data: os.truncate(data / store.DATABASE, 100_000),
    "no header": lambda data: overwrite(data / store.DATABASE, 0, bytes(8192)),
    "a page of zeros": lambda data: overwrite(data / store.DATABASE, 8192, bytes(4096)),
    "no log": lambda data: shutil.rmtree(data / store.LOG),
    "empty log": lambda data: os.truncate(data / WAL, 0),
    "short log": lambda data: os.truncate(data / WAL, 1001),
    "overwritten log": lambda data: overwrite(data / WAL, 0, b"garbage" * 100),
    "no snapshot": lambda data: (data / WAL).rename(data / WAL.replace("0-", "1-")),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_damage_is_refused_with_a_way_out(folder: ClusterFolder, name: str) -> None:
    require_intact(folder)
    backup = make_backup(folder, None)
    DAMAGE[name](folder.etcd)
    with pytest.raises(HpkError, match="`hpk restore` brings back"):
        require_intact(folder)
    with pytest.raises(HpkError, match="damaged"):
        make_backup(folder, None)
    backup.unlink()
    with pytest.raises(HpkError, match=r"There is no backup.*hpk restore --empty"):
        require_intact(folder)


def test_what_a_crash_leaves_is_not_damage(folder: ClusterFolder) -> None:
    size = (folder.etcd / WAL).stat().st_size
    os.truncate(folder.etcd / WAL, size - 5)
    require_intact(folder)
    os.truncate(folder.etcd / WAL, size + 100_000)  # The first release let etcd preallocate.
    overwrite(folder.etcd / store.DATABASE, 4096 + 40, b"torn")
    require_intact(folder)
    folder.etcd.rename(folder.etcd.with_suffix(".new"))
    require_intact(folder)


def test_an_older_copy_of_the_files_is_no_evidence_that_pods_were_deleted(folder: ClusterFolder) -> None:
    make_backup(folder, None)
    check_files(folder)
    assert not spared.uids(folder)
    backups.write(backups.new_path(folder), backups.Header("c1", 1.0, 500), PAIRS)
    check_files(folder)
    assert spared.uids(folder) == {"uid"}


def test_a_cluster_that_never_ran_may_start(tmp_path: Path) -> None:
    folder = ClusterFolder(tmp_path)
    for path in (folder.pods, folder.network, folder.etcd / "member/snap"):
        path.mkdir(parents=True)
    folder.network_finding.touch()
    require_intact(folder)


@pytest.mark.parametrize("seed", range(40))
def test_random_damage_gives_no_traceback(folder: ClusterFolder, seed: int) -> None:
    random = Random(seed)
    path = folder.etcd / random.choice([store.DATABASE, WAL])
    for _ in range(5):
        at = random.randrange(path.stat().st_size) // 4096 * 4096 + random.randrange(100)
        overwrite(path, at, random.randbytes(random.choice([1, 4, 300])))
        with contextlib.suppress(HpkError):
            require_intact(folder)


def test_a_bad_backup_is_refused_before_anything_is_asked_or_moved(folder: ClusterFolder, tmp_path: Path) -> None:
    path, home = tmp_path / "file", Home(tmp_path, tmp_path / "tools")
    backups.write(path, backups.Header("c2", 1.0, 7), PAIRS)
    foreign = path.read_bytes()
    backups.write(path, HEADER, PAIRS)
    good, random = path.read_bytes(), Random(0)
    flipped = [good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in random.sample(range(10, len(good)), 20)]
    cut = [good[:size] for size in (0, 1, 5, 20, 200, len(good) // 2, len(good) - 8, len(good) - 1)]
    before = sorted(folder.root.rglob("*"))
    for bad in (foreign, b"kind: Pod\n", gzip.compress(b"other\n"), good + b"more", good * 2, *flipped, *cut):
        path.write_bytes(bad)
        with pytest.raises(HpkError, match=str(path)):
            restore(home, path, lambda _: pytest.fail("it asked"), print)
    for missing in (tmp_path / "absent", tmp_path, None):
        with pytest.raises(HpkError, match="there is no"):
            restore(home, missing, lambda _: pytest.fail("it asked"), print)
    assert sorted(folder.root.rglob("*")) == before


def test_the_newest_backup_that_is_whole_is_offered(folder: ClusterFolder, tmp_path: Path) -> None:
    _, whole, damaged = (make_backup(folder, None) for _ in range(3))
    os.truncate(damaged, 500)
    questions = []
    with pytest.raises(HpkError, match="nothing was changed"):
        restore(Home(tmp_path, tmp_path), None, lambda text: bool(questions.append(text)), print)
    assert str(whole) in questions[0]
    backups.prune(folder, 2)
    assert backups.kept(folder) == [damaged, whole]


def test_a_backup_replaces_only_a_backup_and_only_with_a_whole_one(folder: ClusterFolder, tmp_path: Path) -> None:
    def failing():
        yield from PAIRS
        raise OSError("the disk is full")

    (place := tmp_path / "place").mkdir()
    path = make_backup(folder, make_backup(folder, place / "file"))
    with pytest.raises(OSError, match="full"):
        backups.write(path, HEADER, failing())
    assert list(place.iterdir()) == [path] and backups.read_header(path).revision == 402
    path.write_text("a thesis")
    for target in (path, place, place / "absent/file"):
        with pytest.raises(HpkError):
            make_backup(folder, target)
    assert path.read_text() == "a thesis"


def test_the_quota_fits_the_address_space_and_exceeds_a_full_database() -> None:
    assert quota(0, resource.RLIM_INFINITY) == 2 << 30
    assert quota(0, 8 << 30) < 2 << 30
    assert quota(2 << 30, resource.RLIM_INFINITY) > 2 << 30

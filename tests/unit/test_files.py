"""What the state folder's reads and removals do about an NFS client. tests/vm has the real one."""

import errno
import os

import pytest

from hpk.state import files


def test_a_missing_name_makes_the_client_look_at_each_folder_up_to_one_that_exists(tmp_path, monkeypatch):
    opened, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, flags: opened.append(path) or real(path, flags))
    assert files.fresh(tmp_path) == tmp_path and opened == []
    assert files.fresh(tmp_path / "logs/main.0.0.log") == tmp_path / "logs/main.0.0.log"
    assert opened == [tmp_path, tmp_path / "logs"]


def busy(times):
    def remove(path):
        if times:
            raise OSError(times.pop(), "busy")

    return remove


def test_removal_waits_for_an_open_file_and_names_one_that_stays_open(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "remove_tree", busy(left := [errno.EBUSY, errno.ENOTEMPTY]))
    files.remove_tree_when_closed(tmp_path)
    assert not left

    (tmp_path / ".nfs0001").touch()
    monkeypatch.setattr(files, "remove_tree", busy([errno.EBUSY]))
    monkeypatch.setattr(files, "CLOSE_SECONDS", -1)
    with pytest.raises(OSError, match=r"still has a file open.*\.nfs0001"):
        files.remove_tree_when_closed(tmp_path)

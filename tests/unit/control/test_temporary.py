"""The folders of `hpk run`."""

import dataclasses

from hpk.controlplane import temporary
from hpk.controlplane.lease import StopRequest, take, this_process
from hpk.state.layout import ClusterFolder


def test_a_later_run_removes_the_folder_of_a_dead_run_and_spares_a_live_one(tmp_path):
    take(ClusterFolder(tmp_path / "1-live"), StopRequest())
    dead = take(ClusterFolder(tmp_path / "2-dead"), StopRequest())
    dead.record(dataclasses.replace(this_process(), birth="of an earlier process with this pid"))
    assert temporary.new_folder(tmp_path, "3").root.name.startswith("3-")
    assert [path.name for path in tmp_path.iterdir()] == ["1-live"]

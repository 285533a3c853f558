"""`hpk down` and `hpk delete`. Both return False if there is no cluster."""

from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.commands.progress import step
from hpk.controlplane.folder import check_format
from hpk.controlplane.stop import shut_down
from hpk.state.layout import ClusterFolder
from hpk.state.volumes import Volumes, remove_cluster


def bring_down(folder: ClusterFolder, *, keep_running: bool = False) -> bool:
    check_format(folder)
    if not folder.root.exists():
        return False
    with step("Stopping the cluster" if keep_running else "Ending jobs and stopping the cluster"):
        shut_down(folder, "keep" if keep_running else "drain")
    return True


def delete_cluster(folder: ClusterFolder, confirm: Callable[[str], bool]) -> bool:
    check_format(folder)
    if not folder.root.exists():
        return False
    if not confirm(
        f"Remove {folder.root}, with all objects and the files of {len(Volumes(folder).paths())} volume(s)?"
    ):
        raise HpkError("nothing was removed; answer y, or pass --yes")
    bring_down(folder)
    with step("Removing objects and volumes"):
        remove_cluster(folder)
    return True

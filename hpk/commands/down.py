"""`hpk down` and `hpk delete`. Both return False if there is no cluster."""

from collections.abc import Callable

from hpk.base.errors import HpkError
from hpk.commands.launch import remove_old_versions
from hpk.commands.progress import step
from hpk.controlplane.folder import check_format
from hpk.controlplane.stop import shut_down
from hpk.state.layout import ClusterFolder
from hpk.state.origin import is_copy
from hpk.state.volumes import own_volumes, remove_cluster


def bring_down(folder: ClusterFolder, *, keep_running: bool = False, backup: bool = True) -> bool:
    check_format(folder)
    if not folder.root.exists():
        return False
    if is_copy(folder):  # It has never run. The control plane and the jobs that it names are the original's.
        return True
    with step("Stopping the cluster" if keep_running else "Ending jobs and stopping the cluster"):
        shut_down(folder, "keep" if keep_running else "drain", backup=backup)
    remove_old_versions()
    return True


def delete_cluster(folder: ClusterFolder, confirm: Callable[[str], bool]) -> bool:
    check_format(folder)
    if not folder.root.exists():
        return False
    if not confirm(f"Remove {folder.root}, with all objects and the files of {len(own_volumes(folder))} volume(s)?"):
        raise HpkError("nothing was removed; answer y, or pass --yes")
    bring_down(folder, backup=False)
    with step("Removing objects and volumes"):
        remove_cluster(folder)
    return True

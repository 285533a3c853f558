"""Makes a container of the node itself, for the image hpk.internal/host.

A user may not put an overlay on a folder that has mounts below it. So the root is a folder on scratch, into which crun
binds each of the node's top-level entries. Where a volume needs a mount point that the node lacks and the user cannot
make, the folder that should hold it is rebuilt in the same way, entry by entry.

Only crun makes these mounts, in the container's own namespace. The agent never sees the node's files below the root,
and so cannot remove them with it.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from hpk.agent.runtime.node.paths import Bind, in_root, make_folder
from hpk.base.records import Json
from hpk.model.variables import job_variables
from hpk.podnet.interface import PodNetwork
from hpk.podnet.modes import names
from hpk.slurm.commands import clean_environment

FOLDER = "/.hpk-host"  # where the container has the files that hpk makes for it
MOST_ENTRIES = 1000  # of a folder that is rebuilt, since each costs a mount
_OWN = ("dev", "proc", "sys", "tmp")  # These are the container's, as with any image.
# bash reads this before a script. It unsets the variable first, since the site's scripts may start bash themselves.
_MODULES_SCRIPT = """\
unset BASH_ENV
hpk_options=$-
set +eu
for hpk_file in /etc/profile.d/*mod*.sh; do [ ! -r "$hpk_file" ] || . "$hpk_file" >/dev/null; done
case $hpk_options in *e*) set -e ;; esac
case $hpk_options in *u*) set -u ;; esac
unset hpk_file hpk_options
"""
_KEPT = ("HPK_HOME", "HPK_TOOLS")
# These belong to the shells that led here, or would lead a pod's programs away from its Services and its own account.
_DROPPED = {
    *("_", "PWD", "OLDPWD", "SHLVL", "PS1", "PROMPT_COMMAND", "USER_PATH", "HOSTNAME", "TERM", "TMPDIR"),
    *("KUBECONFIG", "HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
}


def variables(network: PodNetwork) -> dict[str, str]:
    """Those that the container has unless the pod sets them."""
    return job_environment(os.environ) | names.resolver_variables(network.resolv_conf)


def job_environment(job: Mapping[str, str]) -> dict[str, str]:
    """What the user's shell and the prologue gave the job, without what would tie a new job to this one."""
    env = {
        name: value
        for name, value in clean_environment(job).items()
        if name.upper() not in _DROPPED and (name in _KEPT or not name.startswith("HPK_"))
    }
    env.pop("LD_LIBRARY_PATH", None)  # That is the agent's own.
    if library_path := job_variables(job).library_path:
        env["LD_LIBRARY_PATH"] = library_path
    env |= {name.removeprefix("HPK_SITE_"): value for name, value in job.items() if name.startswith("HPK_SITE_APPT")}
    if not any(name.startswith(("BASH_FUNC_module%", "BASH_FUNC_module(")) for name in env):
        env.setdefault("BASH_ENV", f"{FOLDER}/modules.sh")
    return env


def node_files(network: PodNetwork, folder: Path) -> list[Bind]:
    """Make FOLDER, with the files of /etc that differ from both the node's and an ordinary container's."""
    folder.mkdir()
    (folder / "modules.sh").write_text(_MODULES_SCRIPT)
    texts = {"/etc/nsswitch.conf": names.switch_text()}
    if network.namespace:  # Slurm's controller may be known to the node's file alone. The other modes include that.
        texts["/etc/hosts"] = f"{network.hosts.read_text()}\n# The node's entries.\n{names.node_file('hosts')}"
    for target, text in texts.items():
        (folder / Path(target).name).write_text(text)
    return [Bind(str(folder), FOLDER), *(Bind(str(folder / Path(target).name), target) for target in texts)]


def add_node(configuration: Json, root: Path, binds: Sequence[Bind]) -> None:
    """Put the node below the mounts of an OCI configuration, which are `binds`. This blocks, and raises OSError."""
    mirrored = mirror(Path("/"), root, [bind.target for bind in binds], configuration["process"]["cwd"])
    configuration["mounts"][:0] = [
        {"destination": bind.target, "type": "bind", "source": bind.source, "options": ["rbind"]} for bind in mirrored
    ]
    configuration["linux"]["rootfsPropagation"] = "rslave"  # What the node's automounter mounts later must show.


def mirror(node: Path, root: Path, mount_points: Collection[str], working_dir: str) -> list[Bind]:
    """Fill `root` with the folders and links, and return the mounts, that make it look like `node`."""
    rebuilt = _folders_to_rebuild(node, mount_points, working_dir)
    binds = []
    for folder in sorted(rebuilt):
        make_folder(root / folder, root, 0o755)
        for path in _entries(node, folder):
            if path in rebuilt or path.parts[0] in _OWN:
                continue
            with contextlib.suppress(OSError):  # It may have gone, or be a mount that is closed to this user.
                if stat.S_ISLNK((node / path).lstat().st_mode):
                    (root / path).symlink_to(os.readlink(node / path))
                else:
                    binds.append(Bind(str(node / path), f"/{path}"))
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    return binds


def _folders_to_rebuild(node: Path, mount_points: Collection[str], working_dir: str) -> set[Path]:
    """They are relative to `node`. In a folder that the user can write, crun makes the mount point for real."""

    def resolved(path: str) -> Path:
        return (
            Path(path.lstrip("/")) if path.lstrip("/").split("/")[0] in _OWN else in_root(node, path).relative_to(node)
        )

    covered = {*map(resolved, mount_points), *map(Path, _OWN)}
    rebuilt = {Path()}
    for path in (*covered, resolved(working_dir)):
        if str(path) in _OWN or not covered.isdisjoint(path.parents) or os.path.exists(node / path):
            continue
        holders = [folder for folder in path.parents[:-1] if os.path.isdir(node / folder)]
        writable = [folder for folder in holders if os.access(node / folder, os.W_OK)]
        if not writable:
            rebuilt.update(holders)
        elif writable[0] != holders[0]:  # What the container added to that folder would be lost with it.
            raise OSError(f"cannot make /{path}, since you cannot write to /{holders[0]}; choose another path")
    return rebuilt


def _entries(node: Path, folder: Path) -> list[Path]:
    try:
        found = sorted(os.listdir(node / folder))
    except PermissionError:
        return []
    if len(found) > MOST_ENTRIES:
        raise OSError(
            f"cannot add a path below /{folder}, which has more than {MOST_ENTRIES} entries on this node; "
            "choose another mountPath or workingDir"
        )
    return [folder / name for name in found]

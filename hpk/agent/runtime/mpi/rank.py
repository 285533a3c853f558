"""One task of the step: runs `apptainer exec` for its rank, and cleans up after it."""

import contextlib
import dataclasses
import operator
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from hpk.agent.runtime.apptainer.keeper import START_ERROR, Keeper, Launch, contained
from hpk.agent.runtime.mpi import argo
from hpk.agent.runtime.node.memory import APPTAINER_PEAK, KILLED, Meter, Storage, Watchdog, kernel_kills
from hpk.agent.runtime.node.paths import Bind, in_mount_order
from hpk.agent.runtime.node.scratch import base_on_this_node, end_when_purged, scratch_folder
from hpk.base.errors import HpkError
from hpk.base.frozen import frozen
from hpk.model.network import NetworkPlan
from hpk.state.files import fresh, read_record
from hpk.state.layout import ClusterFolder

OUT_OF_MEMORY = "oom"
_MOST_COMPRESSION = 4
_LAG_SECONDS = 120  # for a shared filesystem to show the first node's files
_LAUNCHERS = ("SLURM_", "SLURMD_", "PMI_", "PMIX_", "OMPI_", "ORTE_", "PRTE_", "HYDRA_", "I_MPI_", "MPI_", "MPIR_")
_FABRICS = ("PALS_", "SLINGSHOT_")
_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")
# A rank in a user namespace of its own may not read another's memory or descriptors, so shared memory must do.
_WITHOUT_PTRACE = {
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_smsc": "^cma",
    "UCX_POSIX_USE_PROC_LINK": "n",
    "UCX_TLS": "^cma",
    "FI_SHM_DISABLE_CMA": "1",
}
# PMIx 5 would map files from a folder in the node's /tmp, which no variable names. It asks its server instead.
_WITHOUT_NODES_TMP = {"PMIX_MCA_gds": "^shmem,shmem2"}


@frozen
class Ranks:
    """What every rank of one run reads."""

    launch: Launch
    label: str  # part of the names of their scratch folders
    scratch_base: str
    make_working_dir: bool
    read_only_root: bool
    memory_limit: int | None
    signals_on_stdin: bool
    network: str = ""  # the socket of each node's member, if the ranks join the pod network
    emissary: argo.Emissary | None = None
    memory_mounts: tuple[str, ...] = ()  # the paths of Memory emptyDirs
    master: tuple[str, ...] = ()  # the address and the port at which PyTorch's ranks meet, unless the tasks are daemons
    overlay: NetworkPlan | None = None  # what ranks on the nodes' own network reach through the fast path
    cluster_folder: str = ""


def launcher_variables(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name.startswith(_LAUNCHERS + _FABRICS) or name in _GPUS}


def rank_number(env: Mapping[str, str]) -> int:
    """Slurm's own number comes last, since under mpiexec it is that of a daemon."""
    return int(next((env[name] for name in ("PMIX_RANK", "PMI_RANK", "SLURM_PROCID") if name in env), "0"))


def torch_variables(master: tuple[str, ...], env: Mapping[str, str]) -> dict[str, str]:
    """What torchrun would set. As for the rank's number, Slurm's own values come last."""

    def first(*names: str, default: str) -> str:
        return next((env[name] for name in names if name in env), default)

    return dict(zip(("MASTER_ADDR", "MASTER_PORT"), master, strict=True)) | {
        "RANK": str(rank_number(env)),
        "WORLD_SIZE": first("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS", default="1"),
        "LOCAL_RANK": first("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID", default="0"),
    }


def rank_argv(argv: tuple[str, ...], rank: int) -> tuple[str, ...]:
    """Argo's wrapper records one exit code and one result for the container, so only the first rank keeps it."""
    return (argo.wrapped(argv) or argv) if rank else argv


def _launcher_folders(variables: Mapping[str, str]) -> list[Bind]:
    """Bind the folders where the launcher's PMIx server keeps what it shares with its clients."""
    folders = {value for name, value in variables.items() if name.startswith(("PMIX_", "OMPI_MCA_orte_", "PALS_"))}
    shared = (path for path in sorted(folders) if path.startswith("/") and os.path.isdir(path))
    return [Bind(path, path) for path in shared if os.stat(path).st_uid == os.getuid() and path.count("/") > 1]


def _for_this_rank(ranks: Ranks, folder: Path) -> Launch:
    launch, variables = ranks.launch, launcher_variables(os.environ)
    binds, flags = [*_launcher_folders(variables), *launch.binds], list(launch.flags)
    if ranks.network:
        from hpk.agent.runtime.mpi.member import join

        binds += join(ranks.network, variables)
    for name in ("root", "tmp", "work"):
        (folder / name).mkdir()
    if ranks.make_working_dir:
        binds.insert(0, Bind(str(folder / "work"), launch.working_dir))
    if not ranks.read_only_root:
        if launch.apptainer.setuid:  # It allows no overlay on a folder, and only a small one in memory.
            binds.insert(0, Bind(str(folder / "tmp"), "/tmp"))
            flags += ["--writable-tmpfs"]
        else:
            flags += ["--overlay", str(folder / "root")]
    defaults = _WITHOUT_NODES_TMP | ({} if launch.apptainer.setuid and not ranks.network else _WITHOUT_PTRACE)
    defaults |= torch_variables(ranks.master, os.environ) if ranks.master else {}
    gpus = {name: value for name, value in variables.items() if name in _GPUS}
    argv = rank_argv(launch.argv, rank_number(os.environ))
    if argv != launch.argv:
        argv += argo.offloaded_arguments(launch.env, launch.binds)
    return dataclasses.replace(
        launch,
        argv=argv,
        env=defaults | {"HOSTNAME": os.uname().nodename} | variables | launch.env | gpus,
        binds=tuple(in_mount_order(binds)),
        flags=tuple(flags),
    )


def _wait_for(path: Path) -> Ranks:
    deadline = time.monotonic() + _LAG_SECONDS
    while True:
        ranks = read_record(path, Ranks)
        needed = [Path(bind.source) for bind in ranks.launch.binds] if ranks else []
        missing = [source for source in needed if not os.path.exists(fresh(source))] if ranks else [path]
        if ranks and not missing:
            return ranks
        if time.monotonic() > deadline:
            raise HpkError(f"{missing[0]} is missing; is it on a filesystem that all nodes share?")
        time.sleep(0.2)


def _meter(ranks: Ranks, folder: Path) -> Meter:
    launch = ranks.launch
    mounts = {bind.target: bind.target in ranks.memory_mounts for bind in launch.binds}
    written = [folder / name for name in ("root/upper", "tmp", "work")]
    volumes = [Path(bind.source) for bind in launch.binds if not mounts[bind.target]]
    sources = None if launch.flags else volumes + written  # Flags mean GPUs, whose driver maps memory of its own.
    image = _MOST_COMPRESSION * os.path.getsize(launch.image)  # Only Apptainer has it mounted.
    return Meter(lambda: contained(os.getpid()), ranks.memory_limit, APPTAINER_PEAK + image, Storage(mounts, sources))


def _spawn_for(ranks: Ranks) -> Callable[[Callable[[], int]], int]:
    """Return what starts the rank: under the fast path's filter, if that is its way to the pod network."""
    if ranks.overlay:
        from hpk.podnet.fastpath.host import open_for_rank

        try:
            return open_for_rank(ranks.overlay, ClusterFolder(Path(ranks.cluster_folder))).spawner.spawn
        except OSError as error:
            print(f"hpk: rank {rank_number(os.environ)} reaches neither ClusterIPs nor pods: {error}", file=sys.stderr)
    return operator.call


def _run(ranks: Ranks, keeper: Keeper, failure: Path) -> int:
    killed: list[bool] = []

    def kill() -> None:
        killed.append(True)
        keeper.signal(signal.SIGKILL)

    with scratch_folder(base_on_this_node(ranks.scratch_base), ranks.label) as folder:
        launch = _for_this_rank(ranks, folder)  # This may join namespaces, so it precedes all threads.
        if ranks.signals_on_stdin:
            keeper.obey(0)
        else:
            signal.signal(signal.SIGTERM, lambda number, _: keeper.stop_with(number))
        emissary = ranks.emissary if rank_number(os.environ) else None
        if emissary and not argo.may_start(emissary, launch.env, lambda: keeper.asked_to_stop):
            if keeper.asked_to_stop:
                _record(failure, str(128 + signal.SIGTERM))
            return 0  # Otherwise rank 0's emissary fails, with Argo's own code.
        meter, kills = _meter(ranks, folder), kernel_kills()
        if ranks.memory_limit:
            Watchdog().watch(meter, kill)
        end_when_purged(folder, lambda: keeper.signal(signal.SIGKILL))
        code, peak = keeper.run(launch, stdin=False, spawn=_spawn_for(ranks))
        by_kernel = kills.settle(kills.mark, failed=code != 0, suspect=code == KILLED and not keeper.asked_to_stop)
        out_of_memory = bool(killed) or by_kernel or meter.peaked_over(peak)
        if code or out_of_memory:
            _record(failure, OUT_OF_MEMORY if out_of_memory else str(code))
        keeper.kill_the_rest()
    return KILLED if out_of_memory else code


def _record(failure: Path, text: str) -> None:
    """Keep the first failure. The launcher reports only the highest code, which is that of the ranks it killed."""
    with contextlib.suppress(OSError):
        failure.symlink_to(text)


def main() -> None:
    """The argument is the path of a Ranks record."""
    path = Path(sys.argv[1])
    try:
        ranks = _wait_for(path)
        keeper = Keeper()
        code = _run(ranks, keeper, path.with_suffix(".failure"))
    except (HpkError, OSError, ValueError) as error:
        print(f"hpk: rank {rank_number(os.environ)} on {os.uname().nodename}: {error}", file=sys.stderr)
        os._exit(START_ERROR)
    # While they are all shutting down, one rank's failure must not cut short the others' grace period.
    os._exit(0 if keeper.asked_to_stop and ranks.signals_on_stdin else code)

"""Gives a container its own GPUs among the job's: devices, the host's driver, and the visible-devices variable."""

import glob
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from hpk.agent.runtime.interface import NotReadyError
from hpk.agent.runtime.node.paths import Bind, in_root
from hpk.base.frozen import frozen
from hpk.model.hostlist import expand_hosts
from hpk.model.plan import Container, Plan
from hpk.model.variables import job_variables

LIBRARY_CACHE = "/etc/ld.so.cache"


@frozen
class Vendor:
    variable: str
    control: str  # the device that shows its driver to be loaded
    devices: tuple[str, ...]
    prefix: str  # where a container finds the libraries and programs
    libraries: str
    programs: tuple[str, ...]
    apptainer_flag: str
    image_wins: bool = False  # whether an image's own libraries may be used, whatever the driver's version
    files: tuple[str, ...] = ()


VENDORS = {
    "nvidia.com/gpu": Vendor(
        variable="CUDA_VISIBLE_DEVICES",
        control="/dev/nvidiactl",
        devices=("/dev/nvidia*", "/dev/gdrdrv"),
        prefix="/usr/local/nvidia",  # NVIDIA's images look here
        libraries=r"lib(?:cuda|cudadebugger|nvcuvid|nvoptix|nvidia-(?!container|gtk)[\w-]+|\w+_nvidia)",
        programs=("nvidia-smi", "nvidia-debugdump", "nvidia-cuda-mps-control", "nvidia-cuda-mps-server"),
        apptainer_flag="--nv",
        files=(
            "/etc/OpenCL/vendors/nvidia.icd",
            "/usr/share/glvnd/egl_vendor.d/10_nvidia.json",
            "/usr/share/vulkan/icd.d/nvidia_icd*.json",
            "/usr/share/nvidia/nvoptix.bin",
        ),
    ),
    "amd.com/gpu": Vendor(
        variable="ROCR_VISIBLE_DEVICES",
        control="/dev/kfd",
        devices=("/dev/kfd", "/dev/dri"),
        prefix="/usr/local/amd",
        libraries=r"lib(?:drm|drm_amdgpu|hsakmt|hsa-runtime64|rocm_smi64|amdocl64)",
        programs=("rocminfo", "rocm-smi"),
        apptainer_flag="--rocm",
        image_wins=True,
    ),
}


@frozen
class GpuAccess:
    binds: tuple[Bind, ...]
    visible: dict[str, list[str]]  # by variable
    paths: dict[str, list[str]]  # folders to add to PATH and LD_LIBRARY_PATH

    def environment(self, env: Mapping[str, str]) -> dict[str, str]:
        added = {name: _choose(own, env.get(name)) for name, own in self.visible.items()}
        for name, folders in self.paths.items():
            if folders:
                added[name] = ":".join(dict.fromkeys(filter(None, (*env.get(name, "").split(":"), *folders))))
        return {**env, **added}


def gpu_access(plan: Plan, container: Container, root: Path) -> GpuAccess:
    """`root` is the container's. Raises NotReadyError if the pod has no GPU here."""
    vendors = _vendors(container)
    # Slurm numbers the GPUs that the job can open, so all device files are bound. The job's cgroup denies the rest.
    devices = [path for vendor in vendors for pattern in vendor.devices for path in sorted(glob.glob(pattern))]
    numbers = _own_gpus(plan, container, os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS", ""))
    devices += [path for number, path in enumerate(_gres_files()) if str(number) in numbers]
    visible = visible_devices(plan, container).visible
    if not devices and not visible:
        raise NotReadyError("CreateContainerError", f"the container asks for a GPU, and has none on {os.uname()[1]}")
    binds = [Bind(path, path) for path in dict.fromkeys(devices) if os.path.exists(path)]
    paths: dict[str, list[str]] = {"LD_LIBRARY_PATH": [], "PATH": []}
    for vendor in () if container.image and container.image.is_host else vendors:  # The node has its own driver.
        programs = {name: path for name in vendor.programs if (path := shutil.which(name))}
        for variable, folder, files in (
            ("LD_LIBRARY_PATH", "lib64", _libraries(vendor, root)),
            ("PATH", "bin", programs),
        ):
            binds += [Bind(path, f"{vendor.prefix}/{folder}/{name}", True) for name, path in files.items()]
            paths[variable] += [f"{vendor.prefix}/{folder}"] if files else []
        binds += [Bind(path, path, True) for pattern in vendor.files for path in glob.glob(pattern)]
    return GpuAccess(tuple(binds), visible, paths)


def visible_devices(plan: Plan, container: Container) -> GpuAccess:
    """Return only the variables, for a container to which Apptainer brings the devices and the driver."""
    # Slurm sets every vendor's variable, and HIP would apply NVIDIA's on top of its own.
    names = [vendor.variable for vendor in _vendors(container)]
    owned = {name: _own_gpus(plan, container, os.environ.get(name, "")) for name in names}
    return GpuAccess((), {name: own for name, own in owned.items() if own}, {})


def apptainer_flags(container: Container) -> list[str]:
    return [vendor.apptainer_flag for vendor in _vendors(container)]


def _vendors(container: Container) -> list[Vendor]:
    """Slurm has one resource for all vendors' GPUs, so the drivers on the node count for more than the request."""
    named = [VENDORS[name] for name in container.gpus]
    present = [vendor for vendor in VENDORS.values() if os.path.exists(vendor.control)]
    return [vendor for vendor in named if vendor in present] or present or named


def _own_gpus(plan: Plan, container: Container, listing: str) -> list[str]:
    """Containers that run together get different GPUs, for as long as the job has enough."""
    gpus = [] if listing == "NoDevFiles" else listing.replace(",", " ").split()
    first = 0
    for other in plan.containers:
        if other.name == container.name:
            break
        first += 0 if other.role == "init" else sum(other.gpus.values())
    return [gpus[(first + place) % len(gpus)] for place in range(min(sum(container.gpus.values()), len(gpus)))]


def _choose(own: Sequence[str], requested: str | None) -> str:
    """As in Kubernetes, numbers that the pod or its image sets count among the container's own GPUs."""
    if requested is None or requested.strip() == "all":
        return ",".join(own)
    words = requested.replace(",", " ").split()
    by_word = {name: name for name in own if not name.isdigit()} | {str(place): name for place, name in enumerate(own)}
    return ",".join(by_word[word] for word in words if word in by_word)


def _libraries(vendor: Vendor, root: Path) -> dict[str, str]:
    """Find the driver's libraries. The loader's cache comes first, since the job's path may hold a toolkit's stubs."""
    wanted = re.compile(vendor.libraries + r"\.so[\d.]*")
    candidates = _cached(Path(LIBRARY_CACHE))
    for folder in filter(os.path.isabs, job_variables().library_path.split(":")):
        candidates += [] if "stubs" in folder.split("/") else sorted(glob.glob(f"{glob.escape(folder)}/lib*.so*"))
    own = set(map(os.path.basename, _cached(in_root(root, LIBRARY_CACHE)))) if vendor.image_wins else set()
    found: dict[str, str] = {}
    for path in candidates:
        name = os.path.basename(path)
        if wanted.fullmatch(name) and name not in found and name not in own and _read(Path(path), 5) == b"\x7fELF\x02":
            found[name] = path
    return found


def _cached(cache: Path) -> list[str]:
    return [os.fsdecode(path) for path in re.findall(rb"(?<=\0)/[^\0]*/lib[^\0/]*", _read(cache))]


def _gres_files() -> list[str]:
    """The device files that gres.conf gives this node's GPUs, in Slurm's order. Empty if Slurm finds them itself."""
    conf = Path(os.environ.get("SLURM_CONF") or "/etc/slurm/slurm.conf").with_name("gres.conf")
    files = []
    for line in _read(conf).decode(errors="replace").splitlines():
        fields = {key.lower(): value for key, value in re.findall(r'(\w+)="?([^\s"]+)', line.partition("#")[0])}
        here = "nodename" not in fields or os.environ.get("SLURMD_NODENAME") in expand_hosts(fields["nodename"])
        if here and fields.get("name") == "gpu":
            files += expand_hosts(fields.get("file", ""))
    return files


def _read(path: Path, size: int = -1) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(size)
    except OSError:
        return b""

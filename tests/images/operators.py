"""Stand-ins for the images of operators and of PyTorch, around programs that were built or installed by hand."""

import shutil
from pathlib import Path

from tests.images import spark
from tests.images.build import Recipe, image
from tests.images.root import Root, run

_SSH_CLIENT = "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nPort 2222\n"
_TORCHRUN = '#!/busybox/sh\nexec /opt/conda/bin/python -m torch.distributed.run "$@"\n'


def static_program(name: str, program: Path, path: str, user: str = "") -> Recipe:
    """Like the published image, it has no shell."""

    @image(name, program, Entrypoint=[path], User=user)
    def fill(root: Root) -> None:
        shutil.rmtree(root / "busybox")
        root.copy(program, path)

    return fill


def mpi_pi(source: Path) -> Recipe:
    """`source` is a checkout of mpi-operator. The published image is Debian's OpenSSH and Open MPI, too."""
    program, sshd_config = source / "examples/v2beta1/pi/pi.cc", source / "build/base/sshd_config"

    @image("mpioperator/mpi-pi:openmpi", program, sshd_config, WorkingDir="/home/mpiuser")
    def fill(root: Root) -> None:
        root.debian(
            "openmpi-bin", "openssh-server", "openssh-client", without=["libhwloc-plugins", "libicu", "systemd"]
        )
        root.debian_alone("libopenmpi-dev")
        root.user("mpiuser", 1000, "/home/mpiuser")
        root.user("sshd", 100)
        root.folder("/run/sshd")
        root.write("/etc/ssh/ssh_config", _SSH_CLIENT)
        root.write("/home/mpiuser/.sshd_config", sshd_config.read_text() + "Port 2222\n")
        root.link("/usr/bin/mpirun", "mpirun.openmpi")
        for library in root.path.glob("usr/lib/libpsm1/libpsm_infinipath.so.1.*"):
            root.link("/usr/lib/libpsm_infinipath.so.1", f"libpsm1/{library.name}")
        header, shared = next(root.path.rglob("mpi.h")), next((root / "usr/lib").glob("*/libmpi.so.40"))
        flags = ["-O2", "-DOMPI_SKIP_MPICXX", f"-I{header.parent}", "-Wl,--allow-shlib-undefined"]
        run("g++", *flags, program, shared, "-o", root / "home/mpiuser/pi")

    return fill


def spark_operator(name: str, program: Path) -> Recipe:
    """The operator runs spark-submit, so its image is Spark's."""
    config = spark.spark.config | {"Entrypoint": ["/usr/bin/spark-operator"], "User": "185:185"}

    @image(name, program, **config)
    def fill(root: Root) -> None:
        spark.spark.fill(root)
        root.copy(program, "/usr/bin/spark-operator")

    return fill


def pytorch(prefix: Path) -> Recipe:
    """`prefix` is a conda environment with PyTorch."""

    @image("pytorch/pytorch:2.13.0", *prefix.glob("conda-meta/pytorch-*.json"))
    def fill(root: Root) -> None:
        root.debian("libc6")
        shutil.copytree(prefix, root / "opt/conda", symlinks=True, ignore=shutil.ignore_patterns("include", "*.a"))
        root.write("/usr/local/bin/torchrun", _TORCHRUN, 0o755)

    return fill

"""Open MPI and MPICH from Debian, each with `mpirun` and with sum.c as `mpi-sum`."""

from pathlib import Path

from tests.images.build import image
from tests.images.root import Root, run

SUM = Path(__file__).with_name("sum.c")
_NEEDLESS = ("openssh", "libhwloc-plugins", "libicu", "libx", "passwd", "libpam", "libdb")


def _compile(root: Root, flavour: str, library: str) -> None:
    header = next(path for path in root.path.rglob("mpi.h") if flavour in str(path.relative_to(root.path)))
    shared = next((root / "usr/lib").glob(f"*/{library}"))
    root.folder("/usr/local/bin")
    output = root / "usr/local/bin/mpi-sum"
    run("gcc", "-O1", f"-I{header.parent}", SUM, shared, "-Wl,--allow-shlib-undefined", "-o", output)
    for launcher in ("mpirun", "mpiexec"):
        root.link(f"/usr/bin/{launcher}", f"{launcher}.{flavour}")
    for archive in (root / "usr/lib").rglob("*.a"):
        archive.unlink()


# Even for one rank, Open MPI insists on finding a remote shell, and the image has no ssh.
@image("openmpi:debian", SUM, Cmd=["mpi-sum"], Env=["OMPI_MCA_plm_rsh_agent=false"])
def openmpi(root: Root) -> None:
    root.debian("openmpi-bin", without=_NEEDLESS)
    root.debian_alone("libopenmpi-dev")
    _compile(root, "openmpi", "libmpi.so.40")
    # Debian makes this link when it installs the package.
    for library in root.path.glob("usr/lib/libpsm1/libpsm_infinipath.so.1.*"):
        root.link("/usr/lib/libpsm_infinipath.so.1", f"libpsm1/{library.name}")


@image("mpich:debian", SUM, Cmd=["mpi-sum"])
def mpich(root: Root) -> None:
    root.debian("mpich", without=_NEEDLESS)
    root.debian_alone("libmpich-dev")
    _compile(root, "mpich", "libmpich.so.12")

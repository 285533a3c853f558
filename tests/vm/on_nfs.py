"""hpk on nodes that have NFS, cgroup v2 and Debian's kernel: the guests of lab/vm. `make test-vm` runs this.

They are emulated, and some twenty times slower than the machine. With HPK_LAB set, that lab and its guests stay up.
"""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.harness.cluster import MIRROR, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.installing import CA_BUNDLE, PACKAGED, as_alice
from tests.harness.lab import CHECKOUT, ROOT, Lab
from tests.harness.waiting import eventually
from tests.images import mpi

pytestmark = pytest.mark.timeout(3600)

PATIENCE = 1500
SLOW_START = {"cluster.start_timeout": PATIENCE}
NODES = ("n1", "n2")
# For each, the version of NFS and the host of the control plane. login has the homes on its own disk.
SITES = {"v4.2": ("4.2", "login"), "v3": ("3", "login"), "control-plane-on-nfs": ("4.2", "login2")}
PARITY = (
    "api/proxy-to-pod-and-service",
    "core/logs-follow",
    "lifecycle/logs-previous",
    "network/cluster-ip",
    "node/pods-and-health",
    "resources/default-limits-positive",
    "scheduling/runtime-class-overhead",
    "security/no-new-privileges",
    "serial/daemon-set-follows-labels",
    "streams/exec-stdin",
    "users/init-chown-for-main",
    "volumes/persistent-claim",
)
# The launcher's unpacking of Python, with a package of one file.
UNPACK = """
import io, runpy, shutil, sys, tarfile, tempfile, zipfile
from pathlib import Path
import zstandard

def archive(name, data):
    with tarfile.open(fileobj=(plain := io.BytesIO()), mode="w") as tar:
        (entry := tarfile.TarInfo(name)).size = len(data)
        tar.addfile(entry, io.BytesIO(data))
    return zstandard.compress(plain.getvalue())

with zipfile.ZipFile(package := io.BytesIO(), "w") as outer:
    outer.writestr("pkg-a.tar.zst", archive("bin/python", b"unpacked"))
    outer.writestr("info-a.tar.zst", archive("info/paths.json", b'{"paths": []}'))
with tempfile.TemporaryDirectory(dir=".") as work:
    shutil.copytree(zstandard.__path__[0], f"{work}/lib/zstandard")
    for name in [name for name in sys.modules if name.startswith("zstandard")]:
        del sys.modules[name]
    sys.path.insert(0, f"{work}/lib")
    runpy.run_path(sys.argv[1])["unpack"](package.getvalue(), Path(work), Path("/prefix"))
    print(Path(work, "prefix/bin/python").read_text())
"""


def vm(lab: Lab, *arguments: str) -> str:
    done = subprocess.run(
        [ROOT / "lab/vm", *arguments], env=os.environ | {"HPK_LAB": lab.name}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"lab/vm {' '.join(arguments)}: {done.stderr}"
    return done.stdout


def use_nfs(lab: Lab, version: str, *nodes: str) -> None:
    for node in nodes:
        if not (lab.dir / "vm" / node / "up").exists():
            vm(lab, "up", node)
        if f"vers={version}," not in lab.out("grep", " /home ", "/proc/mounts", node=node, user="root"):
            eventually(lambda node=node: not vm(lab, "mount", node, f"vers={version}"), 120, "/home to be unused")


@pytest.fixture(scope="module")
def lab() -> Iterator[Lab]:
    conf = vm(Lab("default"), "conf")
    with Factory() as factory:
        if name := os.environ.get("HPK_LAB"):
            Lab(name).up(conf, logins=2)
        yield Lab(name) if name else factory.lab(conf, logins=2)


@pytest.fixture(scope="module", params=SITES)
def site(request: pytest.FixtureRequest, lab: Lab) -> Iterator[Cluster]:
    """Its teardown is a test too: `hpk delete` of a cluster that is running must leave nothing."""
    version, host = SITES[request.param]
    use_nfs(lab, version, *NODES, *({host} - {"login"}))
    with Factory(lab) as factory:
        cluster = factory.cluster(start=False)
        cluster.up(SLOW_START, node=host, timeout=PATIENCE)
        yield cluster
        cluster.hpk("delete", "--yes", node=host, timeout=PATIENCE)
        assert not lab.outside(cluster.state).exists()


def run_cases(site: Cluster, *arguments: str | Path) -> None:
    env = {"PARITY_HOST_DIR": site.home, "PARITY_WAIT": PATIENCE // 3}
    command = CHECKOUT / "tests/parity/run", "-j3", f"--timeout={PATIENCE}", *arguments
    result = site.run(*command, env=env, check=False, timeout=2 * PATIENCE)
    print(result.stdout)
    assert result.returncode == 0, f"{result.stdout}{result.stderr}\n{site.diagnostics()}"


def test_the_cases_for_nfs_and_cgroups(site: Cluster) -> None:
    run_cases(site, "--cases", CHECKOUT / "tests/vm/cases")


def test_a_parity_case_of_each_group(site: Cluster) -> None:
    groups = {path.name for path in (ROOT / "tests/parity/cases").iterdir()}
    assert {case.partition("/")[0] for case in PARITY} == groups
    run_cases(site, *PARITY)


def test_a_pool_of_two_nodes(site: Cluster) -> None:
    site.hpk("pool", "start", "--name=both", "--nodes=2", "--cpus-per-task=1", "--mem=1G", timeout=PATIENCE)
    pods = [pod_manifest(f"pooled{number}", "echo pooled", {"slurm-job.hpk.io/pool": "both"}) for number in (1, 2)]
    for pod in pods:
        pod["spec"]["containers"][0]["resources"] = {"requests": {"cpu": "1"}}
    site.apply(*pods)
    for name in ("pooled1", "pooled2"):
        site.wait_phase(name, "Succeeded", PATIENCE)
        assert site.logs(name) == "pooled\n" and "." in site.job_id(name)
    site.hpk("pool", "stop", "both", timeout=PATIENCE)


def test_mpi_across_two_nodes(site: Cluster) -> None:
    pod = pod_manifest("ranks", "mpi-sum", {"slurm-job.hpk.io/flags": "--nodes=2 --ntasks=2"})
    pod["spec"]["containers"][0]["image"] = mpi.openmpi.load(site)
    site.apply(pod)
    site.wait_phase("ranks", "Succeeded", PATIENCE)
    assert "ranks=2 sum=500500" in site.logs("ranks")


@pytest.mark.parametrize("version", ["4.2", "3"])
def test_hpk_run(lab: Lab, version: str) -> None:
    """Its control plane runs in the job, and so is on NFS too."""
    use_nfs(lab, version, "n2")
    with Factory(lab) as factory:
        cluster = factory.cluster(start=False)
        cluster.put("config.yaml", json.dumps(MIRROR | SLOW_START))
        manifest = cluster.put("pod.json", json.dumps(pod_manifest("once", "echo from-the-pod")))
        job = "srun", "--nodelist=n2", "--cpus-per-task=2", "--mem=2G"
        assert "from-the-pod" in cluster.run(*job, "hpk", "run", "-f", manifest, timeout=PATIENCE).stdout
        assert not list(lab.outside(cluster.home).glob("runs/*"))


def test_the_launcher_can_remove_its_work_folder(lab: Lab) -> None:
    use_nfs(lab, "4.2", "n2")
    assert lab.out("python", "-c", UNPACK, CHECKOUT / "launch", node="n2", timeout=PATIENCE) == "unpacked"


@pytest.fixture(scope="module")
def installed(lab: Lab) -> Iterator[Path]:
    """hpk, a Python of its own and its programs, all in the home, as on RHEL."""
    inside = Path("/home/alice/installed")
    folder = lab.outside(inside)
    (folder / "source").mkdir(parents=True)
    try:
        subprocess.run(["cp", "-a", *PACKAGED, "requirements-dev.txt", folder / "source"], cwd=ROOT, check=True)
        subprocess.run(["cp", "-a", lab.dir.parents[1] / "tools", folder], check=True)
        subprocess.run(["chown", "-R", "alice:", folder], check=True)
        as_alice(
            folder,
            f"{inside}/source/launch --install",
            as_root_first=f"mount --bind {lab.dir}/home /home",
            HOME=inside,
            HPK_HOME=inside,
            HPK_PYTHON="conda-forge",
            PIP_CONSTRAINT=inside / "source/requirements-dev.txt",
            SSL_CERT_FILE=os.environ.get("SSL_CERT_FILE", CA_BUNDLE),
        )
        yield inside
    finally:
        shutil.rmtree(folder)


@pytest.mark.parametrize("version", ["4.2", "3"])
def test_a_pod_costs_few_operations(lab: Lab, installed: Path, version: str) -> None:
    use_nfs(lab, version, "n1")
    script = f"cd {CHECKOUT}; PATH={installed}/bin:$PATH python -m benchmarks nfs"
    print(lab.sh(script, env={"HPK_TOOLS": installed / "tools"}, timeout=2 * PATIENCE))
    rows = json.loads(lab.outside("/home/alice/hpk-benchmarks/results.json").read_text())["nfs"]
    assert [row["met"] for row in rows if row["target"]] == [True, True]

"""container/'s two recipes, built on bases made from Debian's packages in place of a registry's."""

import os
import shutil
from pathlib import Path

import pytest

from hpk.tools.paths import Tools
from tests.harness.cluster import MIRROR, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.home import Home, offloaded
from tests.harness.installing import CA_BUNDLE, PACKAGED, as_alice
from tests.harness.lab import ROOT, Lab
from tests.images.build import CACHE
from tests.images.root import Root, run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2400)]
# What lets this machine reach its package mirrors.
SITE_FILES = (
    "/etc/apt/apt.conf.d",
    "/etc/pip.conf",
    "/usr/local/share/ca-certificates",
    "/etc/hosts",
    "/etc/resolv.conf",
)


@pytest.fixture(scope="module")
def work(lab: Lab, module_make: Factory) -> Path:
    work = lab.shared_folder(f"container-{os.getpid()}")
    module_make.callback(shutil.rmtree, work)
    return work


def test_the_containerfile_makes_the_charts_image(work: Path, make: Factory) -> None:
    listing = run(
        "apt-get", "indextargets", "--format", "$(RELEASE) $(REPO_URI)", "Label: Debian", "Identifier: Packages"
    )
    release, mirror = listing.split()[:2]
    run("debootstrap", "--variant=minbase", "--include=ca-certificates", release, work / "base", mirror)
    run("cp", "-rL", "--parents", *filter(os.path.exists, SITE_FILES), work / "base")
    run("chroot", work / "base", "update-ca-certificates")

    buildah = "buildah", f"--root={work}/store", f"--runroot={work}/run", "--storage-driver=vfs"
    draft = run(*buildah, "from", "scratch").strip()
    run(*buildah, "add", draft, work / "base", "/")
    run(*buildah, "commit", "--rm", draft, "base")
    tag = f"docker-archive:{work}/hpk.tar:docker.io/library/hpk:built"
    options = "--isolation=chroot", "--pull-never", "--build-arg=BASE=localhost/base", "--file=container/Containerfile"
    run(*buildah, "build", *options, f"--tag={tag}", ".", cwd=ROOT)
    (work / "hpk.tar").chmod(0o644)

    home = Home(make)
    home.cluster.hpk("image", "import", work / "hpk.tar")
    home.install("site", image={"tag": "built"})
    home.wait_joined("site")
    home.cluster.apply(pod_manifest("hello", **offloaded("site")))
    home.cluster.wait_ready("hello")
    assert home.cluster.exec("hello", "echo hello") == "hello"


def test_the_packed_hpk_runs_pods(work: Path, lab: Lab, make: Factory) -> None:
    tools = Tools(lab.dir.parents[1] / "tools").runtime_bin
    path = f"{tools}:/usr/sbin:/usr/bin:/sbin:/bin"
    source = work / "source"
    source.mkdir()
    run("cp", "-a", *PACKAGED, "container", source, cwd=ROOT)
    CACHE.mkdir(exist_ok=True)
    Root(source / "base", CACHE).debian("python3-venv", "coreutils")
    run("cp", "-rL", "--parents", *filter(os.path.exists, (*SITE_FILES, CA_BUNDLE)), source / "base")
    run("chown", "-R", "alice:", source)
    base = "--ignore-fakeroot-command --build-arg=BOOTSTRAP=localimage --build-arg=BASE=base"
    as_alice(source, f"apptainer build {base} {work}/hpk.sif container/hpk.def", PATH=path, APPTAINER_TMPDIR=source)
    packed = Path(shutil.copy(ROOT / "container/packed", work))
    run("chmod", "a+rx", packed, work / "hpk.sif")

    cluster = make.cluster(lab=make.lab(), start=False)
    prologue = f'PATH={path}; test -d /hpk || exec {packed} bash "$0"'
    cluster.run(packed, "hpk", "up", *set_flags({**MIRROR, "runtime.prologue": prologue}), env={"PATH": path})
    cluster.apply(pod_manifest("hello", "trap 'echo bye; exit' TERM; echo hello; sleep 600 & wait"))
    cluster.wait_ready("hello")
    assert cluster.run(packed, "kubectl", "exec", "hello", "--", "echo", "in", env={"PATH": path}).stdout == "in\n"
    assert len(list(cluster.lab.outside(cluster.home).rglob("*"))) < 200
    cluster.run(packed, "hpk", "down", env={"PATH": path})
    assert not cluster.lab.jobs()

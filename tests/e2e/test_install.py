"""hpk installed outside the checkout runs pods."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cluster import MIRROR, Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.installing import CA_BUNDLE, PACKAGED, as_alice
from tests.harness.lab import ROOT, Lab


@pytest.fixture(scope="module")
def folder(module_make: Factory, lab: Lab) -> Path:
    """Has a git repository of the working tree in source/."""
    folder = lab.shared_folder(f"install-{os.getpid()}")
    module_make.callback(shutil.rmtree, folder)
    (folder / "source").mkdir()
    subprocess.run(["cp", "-a", *PACKAGED, ".gitignore", folder / "source"], cwd=ROOT, check=True)
    pins = (ROOT / "requirements-dev.txt").read_text().splitlines(keepends=True)
    # The launcher needs an older zstandard for Python 3.6.
    (folder / "requirements-dev.txt").write_text("".join(pin for pin in pins if not pin.startswith("zstandard")))
    subprocess.run(["chown", "-R", "alice:", folder], check=True)
    as_alice(folder, "cd source; git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm a")
    return folder


def run_a_pod(cluster: Cluster) -> None:
    cluster.apply(pod_manifest("hello", "echo hello"))
    cluster.wait_phase("hello", "Succeeded")
    assert cluster.logs("hello") == "hello\n"


def test_the_launcher_brings_a_python_and_installs_from_a_git_url(folder: Path, lab: Lab, make: Factory) -> None:
    old = (lab.dir.parents[1] / "programs/bin/python3.6").resolve()
    (folder / "old-python").write_text(f'#!/bin/sh\nexec {old} "$@"\n')
    (folder / "old-python").chmod(0o755)
    home = folder / "hpk home"
    output = as_alice(
        folder,
        "python3 --version; source/launch --install",
        as_root_first='for python in /usr/bin/python3.[0-9][0-9]; do mount --bind old-python "$python"; done',
        HPK_HOME=home,
        PIP_CONSTRAINT=folder / "requirements-dev.txt",
        HPK_SOURCE=f"git+file://{folder}/source",
        SSL_CERT_FILE=os.environ.get("SSL_CERT_FILE", CA_BUNDLE),
    )
    assert "Python 3.6." in output
    assert next(home.glob("versions/*/bin/python")).resolve().is_relative_to(home)

    # The command, its Python and its packages all move with the home.
    home = home.rename(folder / "moved home")

    # What a module for another Python leaves behind.
    for name in ("json.py", "asyncio.py", "sitecustomize.py", "libssl.so.3", "libz.so.1"):
        lab.put(f"module/{name}", "raise SystemExit('this is the module')")
    module = {"PYTHONPATH": "/home/alice/module", "PYTHONHOME": "/home/alice/module"}
    module["LD_LIBRARY_PATH"] = "/home/alice/module"
    prologue = "export " + " ".join(f"{name}={value}" for name, value in module.items())
    cluster = make.cluster(home=home, start=False)
    cluster.run(home / "bin/hpk", "up", *set_flags({**MIRROR, "runtime.prologue": prologue}), env=module)
    run_a_pod(cluster)
    assert cluster.pod("hello")["status"]["podIP"].startswith("10.244.")  # no failed trial made it fall back


def test_a_wheel_runs_pods(folder: Path, make: Factory) -> None:
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={folder}"]
    subprocess.run(build, cwd=folder / "source", check=True, capture_output=True)
    next(folder.glob("*.whl")).chmod(0o644)
    # The test above installs the dependencies. This one borrows the lab's.
    install = "python3 -m venv env; env/bin/pip install -q --no-deps --no-compile *.whl"
    as_alice(folder, f"{install}; cd env/lib/*/site-packages; echo /opt/hpk/packages >borrowed.pth")
    cluster = make.cluster(start=False)
    assert cluster.run(folder / "env/bin/python", "-c", "import hpk; print(hpk.__file__)").stdout.startswith(
        str(folder)
    )
    cluster.run(folder / "env/bin/hpk", "up", *set_flags(MIRROR))
    run_a_pod(cluster)

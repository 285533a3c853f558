"""Installs run on this machine's own network, since the lab has none."""

import os
import subprocess
from pathlib import Path

from tests.harness.lab import ROOT

RELEASE = "9c25e0d6342cd87b27cb688bc8387f364586a046"
PATH = "/usr/local/bin:/usr/bin:/bin"
CA_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
PACKAGED = ("hpk", "templates", "launch", "pyproject.toml", "README.md", "LICENSE")


def as_alice(folder: Path, script: str, *, as_root_first: str = ":", **variables: str | Path) -> str:
    """Runs in a mount namespace of its own, with `folder` as her home."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("HPK_", "XDG_"))}
    env |= {"HOME": str(folder), "PATH": PATH}
    become = f'{as_root_first}; exec setpriv --reuid alice --regid alice --clear-groups sh -ec "$0"'
    command = ["unshare", "--mount", "sh", "-ec", become, script]
    result = subprocess.run(command, cwd=folder, env=env | variables, capture_output=True, text=True, timeout=1500)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def prepare_upgrade(folder: Path) -> None:
    """Puts the release in release/, and the working tree in source/."""
    for name in ("release", "source"):
        (folder / name).mkdir()
    archive = subprocess.run(["git", "-c", f"safe.directory={ROOT}", "archive", RELEASE], cwd=ROOT, capture_output=True)
    assert archive.returncode == 0, f"this test needs the repository's whole history: {archive.stderr.decode()}"
    subprocess.run(["tar", "-x", "-C", folder / "release"], input=archive.stdout, check=True)
    subprocess.run(["cp", "-a", *PACKAGED, "requirements-dev.txt", folder / "source"], cwd=ROOT, check=True)
    subprocess.run(["chown", "-R", "alice:", folder], check=True)


def install(folder: Path, source: str) -> str:
    """The lab has no network, so the launcher installs from outside it."""
    pins = folder / source / "requirements-dev.txt"
    return as_alice(folder, f"{source}/launch --install", HPK_HOME=folder / "home", PIP_CONSTRAINT=pins)

"""Installs run on this machine's own network, since the lab has none."""

import os
import subprocess
from pathlib import Path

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

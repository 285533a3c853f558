"""`hpk env`: what a user's programs need in order to reach the cluster."""

import ipaddress
import os
import re

import yaml

from hpk.base.errors import HpkError
from hpk.controlplane.folder import read_info
from hpk.state.layout import ClusterFolder
from hpk.tools.paths import Tools


def variables(folder: ClusterFolder, tools: Tools) -> dict[str, str]:
    path = [str(tools.user_bin), *os.environ.get("PATH", os.defpath).split(":")]
    direct = [entry.strip() for name in ("NO_PROXY", "no_proxy") for entry in os.environ.get(name, "").split(",")]
    direct += ["localhost", "127.0.0.1"]
    if info := read_info(folder):
        direct += [info.host, info.address]
        if ipaddress.ip_address(info.address).is_private:  # the control plane may move to a neighbour
            direct.append(str(ipaddress.ip_network(f"{info.address}/16", strict=False)))
    no_proxy = "*" if "*" in direct else ",".join(dict.fromkeys(filter(None, direct)))
    return {
        "KUBECONFIG": str(folder.kubeconfig),
        "PATH": ":".join(dict.fromkeys(path)),
        "NO_PROXY": no_proxy,
        "no_proxy": no_proxy,
    }


def suggestion() -> str:
    """The line that sets those variables, in the shell that ran this command, or else in the user's login shell."""
    try:
        parent = os.readlink(f"/proc/{os.getppid()}/exe")
    except OSError:
        parent = ""
    # A script's interpreter says nothing of the shell that the user types in.
    typed_in = _is_interactive(os.getppid()) and _shell_of(parent)
    shell = typed_in or _shell_of(os.environ.get("SHELL", ""))
    if shell == "fish":
        return "hpk env --shell fish | source"
    return f'eval "`hpk env --shell {shell}`"' if shell in ("csh", "tcsh") else 'eval "$(hpk env)"'


def _shell_of(program: str) -> str:
    found = re.match(r"-?(?:bsd-)?(fish|t?csh|(?:ba|z|m?k|da)?sh)(?![a-z])", os.path.basename(program.strip()))
    return found[1] if found else ""


def _is_interactive(pid: int) -> bool:
    """Whether a shell was started without a script or a command to run."""
    try:
        with open(f"/proc/{pid}/cmdline", "rb") as file:
            return all(word.startswith(b"-") for word in file.read().split(b"\0")[1:-1])
    except OSError:
        return False


def choose_namespace(folder: ClusterFolder, given: str | None) -> str:
    """By default, the one that kubectl uses."""
    if given is not None:
        return checked_name(given, "namespace")
    try:
        config = yaml.safe_load(folder.kubeconfig.read_bytes())
        contexts = {entry["name"]: entry["context"] for entry in config["contexts"]}
        return str(contexts[config["current-context"]]["namespace"] or "default")
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return "default"


def checked_name(text: str, kind: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name := text.strip().lower()):
        raise HpkError(f"{text!r} is not the name of a {kind}")
    return name

"""Names of architectures, and the PATH of a container whose image sets none."""

import os

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_ARCHITECTURES = {"x86_64": "amd64", "x86-64": "amd64", "aarch64": "arm64", "i686": "386", "armv7l": "arm"}


def architecture_name(machine: str) -> str:
    """The name that images and Kubernetes give to what `uname -m` or a person calls an architecture."""
    machine = machine.strip().lower().removeprefix("linux/").partition("/")[0]
    return _ARCHITECTURES.get(machine, machine)


def this_architecture() -> str:
    return architecture_name(os.uname().machine)

"""A pod's place in the network."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class NetworkPlan:
    mode: Literal["overlay", "cni", "host"] = "host"
    ip: str = ""  # assigned by the kubelet in overlay mode
    fast_path: bool | None = None  # None leaves it to the kernel's version

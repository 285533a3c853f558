"""The network's parity cases with the fast path off, and pods on different nodes."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import SPREAD, each_case, running_cases

# The fast path is on wherever the kernel allows it, so `make test` runs the other cases only with it.
QUICK = (
    "network/api-access",
    "network/cluster-ip",
    "network/own-address",
    "network/ping",
    "network/pod-to-pod",
    "network/ready-endpoints",
    "network/same-port",
    "network/udp",
)


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"network.mode": "overlay", "network.fast_path": "off"}, lab=module_make.lab(SPREAD))
    with running_cases(request, cluster) as check:
        yield check


@each_case("network/", quick=QUICK, without=("network/host-network-to-service",))  # That needs the fast path.
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

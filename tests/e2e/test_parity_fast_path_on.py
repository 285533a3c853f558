"""The network's parity cases with the fast path on, and pods on different nodes."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import SPREAD, each_case, running_cases


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"network.mode": "overlay", "network.fast_path": "on"}, lab=module_make.lab(SPREAD))
    with running_cases(request, cluster) as check:
        yield check


@each_case("network/")
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

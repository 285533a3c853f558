"""The core parity cases with pods in their nodes' own network."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import each_case, running_cases

# What can depend on the pod's network. The rest is the same code as with the overlay.
QUICK = (
    "core/deployment",
    "core/env-exact",
    "core/env-field-refs",
    "core/hostname",
    "core/logs-follow",
    "core/running-status",
)


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"network.mode": "host"})
    with running_cases(request, cluster) as check:
        yield check


@each_case("core/", quick=QUICK)
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

"""The core parity cases with pods in their nodes' own network."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import each_case, running_cases


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"network.mode": "host"})
    with running_cases(request, cluster) as check:
        yield check


@each_case("core/")
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

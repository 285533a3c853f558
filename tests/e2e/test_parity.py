"""The parity cases with the default settings. The network's have files of their own."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.cluster import Cluster
from tests.harness.parity import each_case, running_cases


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, shared_cluster: Cluster) -> Iterator[Callable[[str], None]]:
    with running_cases(request, shared_cluster) as check:
        yield check


@each_case(without=("network/",))
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

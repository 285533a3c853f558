"""The parity cases with pods as steps of a pool."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import each_case, running_cases
from tests.harness.pools import GROUPS, QUICK_STEPS


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"pools.idle": "1h", "pools.wait": "1h"}, lab=module_make.lab())
    cluster.hpk("pool", "start", "--nodes=2", "--cpus-per-task=16", "--mem=12G")
    with running_cases(request, cluster) as check:
        yield check


@each_case(*GROUPS, quick=QUICK_STEPS)
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

"""The parity cases with pods as steps of a pool."""

from collections.abc import Callable, Iterator

import pytest

from tests.harness.factory import Factory
from tests.harness.parity import each_case, running_cases

# What depends on how the pod is started and stopped. The rest is the same code as in a job of its own.
QUICK = (
    "core/awkward-",
    "core/delete-",
    "core/env-exact",
    "core/exit-",
    "core/hostname",
    "core/job-indexed",
    "core/private-rootfs",
    "lifecycle/active-deadline",
    "lifecycle/oom-killed",
    "lifecycle/process-namespace",
    "lifecycle/run-as-user",
    "network/api-access",
    "network/cluster-ip",
    "network/same-port",
    "streams/exec-context",
    "streams/port-forward",
    "volumes/host-path",
    "volumes/live-update",
)


@pytest.fixture(scope="module")
def parity(request: pytest.FixtureRequest, module_make: Factory) -> Iterator[Callable[[str], None]]:
    cluster = module_make.cluster({"pools.idle": "1h", "pools.wait": "1h"}, lab=module_make.lab())
    cluster.hpk("pool", "start", "--nodes=2", "--cpus-per-task=16", "--mem=12G")
    with running_cases(request, cluster) as check:
        yield check


@each_case("core/", "lifecycle/", "network/", "streams/", "volumes/", quick=QUICK)
def test_case(parity: Callable[[str], None], case: str) -> None:
    parity(case)

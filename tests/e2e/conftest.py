"""Fixtures for tests in the lab. Each pytest process has one shared lab and one shared cluster."""

import contextlib
import os
import subprocess
from collections.abc import Generator, Iterator

import pytest

from tests.harness.cluster import Cluster
from tests.harness.factory import Factory, remove_abandoned_labs
from tests.harness.lab import Lab

LONGEST = (
    "test_parity.py",
    "test_site_rules.py",
    "test_join_chart.py",
    "test_slurm.py",
    "test_doctor.py",
    "test_control_recovery.py",
    "test_homes.py",
    "test_users_many.py",
    "test_workloads.py",
    "test_upgrade.py",
    "test_install.py",
    "test_gangs.py",
    "test_users.py",
    "test_stalled_mount.py",
    "test_pools.py",
    "test_network_sites.py",
    "test_parity_fast_path_on.py",
    "test_file_faults.py",
    "test_pods.py",
    "test_control_health.py",
    "test_healing.py",
    "test_parity_fork.py",
    "test_image_build.py",
    "test_time_limits.py",
    "test_backups.py",
    "test_limits.py",
)


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Long files start first, so that the short ones fill the gaps and the processes end together."""
    places = {name: place for place, name in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@pytest.fixture(scope="session")
def lab() -> Iterator[Lab]:
    """The shared lab: the one that $HPK_LAB names, or a new one. A test that damages a lab makes its own."""
    remove_abandoned_labs()
    if name := os.environ.get("HPK_LAB"):
        named = Lab(name)
        named.up()
        yield named
    else:
        with Factory() as factory:
            yield factory.lab()


@pytest.fixture(scope="session")
def shared_cluster(lab: Lab) -> Iterator[Cluster]:
    """Has the default settings. Tests leave it as they found it."""
    with Factory(lab) as factory:
        yield factory.cluster()


def _new_namespace(cluster: Cluster) -> Iterator[Cluster]:
    view = cluster.in_new_namespace()
    yield view
    view.delete_namespace()


@pytest.fixture
def cluster(shared_cluster: Cluster) -> Iterator[Cluster]:
    """The shared cluster, in a namespace for this test."""
    yield from _new_namespace(shared_cluster)


@pytest.fixture(scope="module")
def module_cluster(shared_cluster: Cluster) -> Iterator[Cluster]:
    """The shared cluster, in a namespace for this file, whose tests can then share pods."""
    yield from _new_namespace(shared_cluster)


@pytest.fixture
def make(lab: Lab) -> Iterator[Factory]:
    """Makes clusters and labs for this test."""
    with Factory(lab) as factory:
        yield factory


@pytest.fixture(scope="module")
def module_make(lab: Lab) -> Iterator[Factory]:
    """Makes clusters and labs for this file."""
    with Factory(lab) as factory:
        yield factory


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Adds the state of a failed test's clusters to its report."""
    report = yield
    if report.failed and report.when != "teardown":
        values = getattr(item, "funcargs", {}).values()
        clusters = [value for value in values if isinstance(value, Cluster)]
        clusters += [cluster for value in values if isinstance(value, Factory) for cluster in value.clusters]
        for home, cluster in {cluster.home: cluster for cluster in clusters}.items():
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                report.sections.append((f"cluster {home}", cluster.diagnostics()))
    return report

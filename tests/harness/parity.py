"""Runs the parity cases from pytest. They mostly wait, so several run at a time while the tests collect results."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import pytest

from tests.harness.cluster import BRIEF_KUBECTL, Cluster
from tests.harness.lab import CHECKOUT, REGISTRY, ROOT

FOLDER = ROOT / "tests/parity/cases"
SERIAL = "serial/"  # These cases change the whole cluster, so each runs alone, after the others.
CASES = sorted(
    (f"{path.parent.name}/{path.stem}" for path in FOLDER.glob("*/*.sh")),
    key=lambda case: (case.startswith(SERIAL), case),
)
AT_ONCE = 4
SPREAD = "SelectTypeParameters=CR_Core_Memory,CR_LLN"  # each job goes to the least loaded node


def each_case(*groups: str, quick: tuple[str, ...] = ("",), without: tuple[str, ...] = ()) -> pytest.MarkDecorator:
    """Gives a test the parameter `case`. Arguments are prefixes of names; cases outside `quick` are marked slow."""
    chosen = [case for case in CASES if case.startswith(groups or "") and not case.startswith(without)]
    return pytest.mark.parametrize(
        "case", [pytest.param(case, marks=() if case.startswith(quick) else pytest.mark.slow) for case in chosen]
    )


@contextlib.contextmanager
def running_cases(request: pytest.FixtureRequest, cluster: Cluster) -> Iterator[Callable[[str], None]]:
    """Starts the cases that were selected from the fixture's file, and gives a function that checks one."""
    items: list[Any] = [item for item in request.session.items if item.path == request.path]
    selected = [item.callspec.params["case"] for item in items if "case" in item.fixturenames]
    host_dir = cluster.lab.shared_folder("parity")
    if any("parity/python:" in (FOLDER / f"{case}.sh").read_text() for case in selected):
        images = CHECKOUT / "tests/parity/images"
        cluster.lab.run("python3", images, cluster.lab.images, "--python", "--push", REGISTRY, user="root")

    def run(case: str) -> tuple[int, str]:
        env = {"PARITY_HOST_DIR": host_dir, "PARITY_WAIT": 150, **BRIEF_KUBECTL}
        result = cluster.run(CHECKOUT / "tests/parity/run", "--timeout=450", case, env=env, check=False, timeout=580)
        return result.returncode, result.stdout + result.stderr

    def check(case: str) -> None:
        if case.startswith(SERIAL):
            wait(results.values())
            status, output = run(case)
        else:
            status, output = results[case].result()
        if status:
            pytest.fail(f"{output}\n{cluster.diagnostics()}", pytrace=False)

    pool = ThreadPoolExecutor(AT_ONCE)
    try:
        results = {case: pool.submit(run, case) for case in selected if not case.startswith(SERIAL)}
        yield check
    finally:
        pool.shutdown(cancel_futures=True)

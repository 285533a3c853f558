"""Stored scripts and running supervisors of earlier versions start these modules by name, so the names must stay."""

import ast
import importlib
import importlib.util
import inspect
from pathlib import Path

import pytest

# These are started as `from MODULE import main; main()`.
CALLED = (
    "hpk.agent.main",
    "hpk.agent.runtime.apptainer.keeper",
    "hpk.agent.runtime.mpi.launcher",
    "hpk.agent.runtime.mpi.rank",
    "hpk.agent.runtime.mpi.share_server",
    "hpk.agent.runtime.mpi.sweeper",
    "hpk.cli.main",
    "hpk.controlplane.survey",
)
# These are started as `python -m MODULE`.
RUN = (
    "hpk",
    "hpk.cli.control_job",
    "hpk.controllers",
    "hpk.controlplane.credentials",
    "hpk.controlplane.supervisor",
    "hpk.controlplane.sweeper",
    "hpk.images.building.as_root",
    "hpk.images.convert",
    "hpk.join.gateway",
    "hpk.join.home",
    "hpk.kubelet",
    "hpk.tools.conda",
)


def starts_a_program(statement):
    if isinstance(statement, ast.If):
        return ast.unparse(statement.test) == "__name__ == '__main__'"
    return ast.unparse(statement) == "main()"


@pytest.mark.parametrize("name", CALLED)
def test_main_can_be_called_without_arguments(name):
    main = importlib.import_module(name).main
    inspect.signature(main).bind()
    assert not inspect.iscoroutinefunction(main)


@pytest.mark.parametrize("name", RUN)
def test_python_can_run_the_module(name):
    spec = importlib.util.find_spec(name)
    if spec.submodule_search_locations:
        spec = importlib.util.find_spec(f"{name}.__main__")
    module = ast.parse(Path(spec.origin).read_text())
    assert any(map(starts_a_program, module.body)), "run as a program, it would do nothing"
    for statement in module.body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            exec(ast.unparse(statement), {"__package__": spec.parent})

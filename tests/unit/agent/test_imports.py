"""What runs on a compute node has no site-packages, and pays for each import on a shared filesystem."""

import subprocess
import sys

import grimp
import pytest

from hpk.base.python import PACKAGE

ON_COMPUTE_NODES = ("hpk.agent", "hpk.controlplane.survey", "hpk.podnet.trial", "hpk.traps.tracer")


def foreign_imports(package, roots):
    """Each import from outside the standard library that `roots` can reach, inside a function or not."""
    graph = grimp.build_graph(package, include_external_packages=True, cache_dir=None)
    assert set(roots) <= graph.modules
    waiting = [module for module in graph.modules for root in roots if f"{module}.".startswith(f"{root}.")]
    seen, foreign = set(), set()
    while waiting:
        if (module := waiting.pop()) in seen:
            continue
        seen.add(module)
        if "." in module:  # Importing a module runs its package's __init__.py too.
            waiting.append(module.rpartition(".")[0])
        for imported in graph.find_modules_directly_imported_by(module):
            top = imported.partition(".")[0]
            if top == package:
                waiting.append(imported)
            elif top not in sys.stdlib_module_names:
                foreign.add((module, top))
    return foreign


def test_compute_nodes_need_only_the_standard_library():
    assert foreign_imports("hpk", ON_COMPUTE_NODES) == set()


def test_the_check_finds_offenders_however_they_are_reached(tmp_path, monkeypatch):
    sources = {
        "__init__": "",
        "agent/__init__": "",
        "agent/main": "import json, direct\ndef later():\n    from sample.shared import helper\n",
        "shared/__init__": "import in_package\n",
        "shared/helper": "def later():\n    from lazy.inner import name\n",
        "shared/unused": "import harmless\n",
    }
    for name, source in sources.items():
        path = tmp_path / "sample" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    expected = {("sample.agent.main", "direct"), ("sample.shared", "in_package"), ("sample.shared.helper", "lazy")}
    assert foreign_imports("sample", ["sample.agent"]) == expected


def loaded_by(module):
    code = f"import sys; sys.path.append(sys.argv[1]); from {module} import main; print(*sys.modules)"
    return set(subprocess.check_output([sys.executable, "-ISc", code, PACKAGE.parent], text=True).split())


@pytest.mark.parametrize("name", ["mpi.rank", "mpi.launcher", "mpi.sweeper", "apptainer.keeper"])
def test_ranks_and_their_helpers_start_without_asyncio(name):
    assert "asyncio" not in loaded_by(f"hpk.agent.runtime.{name}")


def test_the_agent_starts_without_what_few_pods_need():
    rare = ["runtime.mpi", "runtime.apptainer", "runtime.crun", "runtime.gpus", "probes.requests"]
    assert not loaded_by("hpk.agent.main") & {f"hpk.agent.{name}" for name in rare}

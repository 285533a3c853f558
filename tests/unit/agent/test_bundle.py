"""A compute node loads the agent from one file, and does without that file if it must."""

import marshal
import os
import shutil
import subprocess
import sys

import pytest

from hpk.base.python import PACKAGE, python_command
from hpk.state import bundles
from hpk.state.layout import ClusterFolder

# It imports what an ordinary pod does, and prints the modules that had to be read from files of their own.
PROBE = """
import sys

def main():
    import hpk.agent.main, hpk.agent.runtime.crun.runtime, hpk.podnet.modes.overlay, hpk.podnet.modes.wiring
    import hpk.podnet.fastpath.dispatch, hpk.traps.tracer, hpk.agent.runtime.mpi.rank
    import hpk.agent.probes.requests
    from hpk.agent.runtime import users
    from hpk.base.python import python_command

    loaders = {name: type(getattr(module, "__loader__", None)).__name__ for name, module in sys.modules.items()}
    print(repr({
        "from files": {name for name, kind in loaders.items() if kind == "SourceFileLoader"},
        "file": users.__file__,
        "helper": python_command("hpk.traps.tracer"),
        "arguments": sys.argv[1:],
    }))
"""


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return bundles.current_bundle(ClusterFolder(tmp_path_factory.mktemp("a state's folder")))


@pytest.fixture
def start(tmp_path):
    (tmp_path / "probe.py").write_text(PROBE)
    (tmp_path / "hpk").symlink_to(PACKAGE)

    def start(bundle):
        command = [str(tmp_path) if word == str(PACKAGE.parent) else word for word in python_command("probe", bundle)]
        found = eval(subprocess.check_output([*command, "one", "two"]))
        assert found["arguments"] == ["one", "two"]
        # The interpreter has loaded its codecs before it runs any command.
        found["from files"] -= {"probe", "encodings", "encodings.aliases", "encodings.utf_8", "linecache"}
        return found

    return start


def changed(bundle, folder, place, value):
    parts = list(marshal.loads(bundle.read_bytes()))
    parts[place] = value
    (folder / "changed").write_bytes(marshal.dumps(tuple(parts)))
    return folder / "changed"


def test_every_module_comes_from_the_bundle_and_helpers_use_it_too(bundle, start):
    found = start(bundle)
    assert found["from files"] == set()
    assert found["file"] == str(PACKAGE / "agent/runtime/users.py")
    assert found["helper"] == python_command("hpk.traps.tracer", bundle)


def test_another_build_of_python_keeps_its_own_library(bundle, start, tmp_path):
    from_files = start(changed(bundle, tmp_path, 2, "3.11.0 (another build)"))["from files"]
    assert "asyncio" in from_files and not any(name.startswith("hpk") for name in from_files)


@pytest.mark.parametrize("fault", ["gone", "cut short", "another Python"])
def test_a_bundle_that_cannot_be_used_is_passed_over(bundle, start, tmp_path, fault):
    path = changed(bundle, tmp_path, 0, "cpython-399" if fault == "another Python" else sys.implementation.cache_tag)
    if fault == "gone":
        path.unlink()
    elif fault == "cut short":
        os.truncate(path, 100_000)
    assert "hpk.agent.main" in start(path)["from files"]


def test_changed_code_gets_a_new_bundle_and_only_the_last_few_stay(tmp_path, monkeypatch):
    cluster, made = ClusterFolder(tmp_path), []
    monkeypatch.setattr(bundles, "CHECK_SECONDS", 1e-9)
    monkeypatch.setattr(bundles, "python_command", lambda module: ["echo", "code"])
    for version in "aabcde":
        monkeypatch.setattr(bundles, "this_version", lambda version=version: version)
        made.append(bundles.current_bundle(cluster))
        os.utime(made[-1], (len(made), len(made)))
    assert made[0] == made[1] and set(cluster.bundles.iterdir()) == set(made[-3:]) and len(set(made)) == 5
    shutil.rmtree(cluster.bundles)
    assert bundles.current_bundle(cluster).read_text() == "code\n"


def test_a_pod_starts_without_a_bundle_if_none_can_be_written(tmp_path):
    (tmp_path / "bundles").touch()
    assert bundles.current_bundle(ClusterFolder(tmp_path)) is None

"""The launcher keeps versions side by side. pip is a stand-in here; the end-to-end tests use the real one."""

import subprocess
import types
from pathlib import Path

import pytest

LAUNCH = Path(__file__).resolve().parents[2] / "launch"


@pytest.fixture
def source(tmp_path, monkeypatch):
    source = tmp_path / "source"
    for name in ("pyproject.toml", "hpk/main.py", "templates/job.sh.j2"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text(name)
    (source / "hpk/templates").symlink_to("../templates")
    monkeypatch.setenv("HPK_SOURCE", str(source))
    monkeypatch.delenv("HPK_PYTHON", raising=False)
    return source


@pytest.fixture
def launch(source):
    launch = types.ModuleType("launch")
    launch.__file__ = str(LAUNCH)
    exec(LAUNCH.read_text(), vars(launch))
    launch.installs = []
    launch.installer = lambda base, work: base
    launch.pip = lambda *arguments: launch.installs.append(arguments)
    return launch


@pytest.fixture
def home(tmp_path):
    return tmp_path / "hpk home"


def versions(home):
    return set(home.glob("versions/[!.]*"))


def test_the_same_source_is_installed_once(launch, source, home):
    launch.install(home)
    (source / "hpk/__pycache__").mkdir()
    (source / "hpk/__pycache__/main.pyc").touch()
    launch.install(home)
    assert len(launch.installs) == len(versions(home)) == 1


@pytest.mark.parametrize("changed", ["pyproject.toml", "hpk/main.py", "templates/job.sh.j2"])
def test_a_changed_source_goes_beside_the_last_and_can_be_changed_back(launch, source, home, changed):
    command = Path(launch.install(home))
    first, script = versions(home), command.read_text()
    (source / changed).write_text("changed")
    launch.install(home)
    (second,) = versions(home) - first
    assert first < versions(home) and f"/versions/{second.name}/" in command.read_text()
    (source / changed).write_text(changed)
    launch.install(home)
    assert command.read_text() == script and len(launch.installs) == 2


def test_a_failed_install_leaves_the_last_version_in_use(launch, source, home):
    command = Path(launch.install(home))
    before = versions(home), command.read_text()

    def fail(*arguments):
        raise launch.LaunchError("Disk quota exceeded")

    launch.pip = fail
    (source / "hpk/main.py").write_text("changed")
    with pytest.raises(launch.LaunchError):
        launch.install(home)
    assert (versions(home), command.read_text()) == before


def test_an_install_that_was_killed_is_made_again(launch, home):
    launch.install(home)
    (version,) = versions(home)
    (version / "complete").rename(version / "half-written")
    launch.install(home)
    assert len(launch.installs) == 2 and not (version / "half-written").exists()


@pytest.mark.parametrize("how", ["mv", "cp -a", "link"])
def test_the_command_runs_the_version_beside_it(launch, home, how):
    launch.install(home)
    new = home.with_name("new")
    if how == "link":
        (new / "bin").mkdir(parents=True)
        (new / "bin/hpk").symlink_to(home / "bin/hpk")
    else:
        subprocess.run([*how.split(), home, new], check=True)
    (version,) = versions(home if how == "link" else new)
    package = next(version.glob("lib/*/site-packages")) / "hpk.py"
    package.write_text("import sys; print(sys.prefix)")
    assert subprocess.check_output([new / "bin/hpk"], text=True) == f"{version}\n"
    launch.install(version.parents[1])
    assert len(launch.installs) == 1

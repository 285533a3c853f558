"""`hpk image build`, `push` and `export`, as a user without a subuid range."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from hpk.tools import extras
from hpk.tools.paths import Tools
from tests.e2e.test_container import SITE_FILES
from tests.harness.cluster import MIRROR, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.installing import as_alice
from tests.harness.lab import REGISTRY, TOOLS, Lab
from tests.harness.waiting import eventually
from tests.images.root import run

DOCKERFILE = """\
\ufeffARG BASE=absent:1
FROM ${BASE} AS busybox
RUN echo made >/made && chown 1000:1000 /made

FROM absent:2 AS unused

FROM busybox:1.36
ARG WORD
COPY --from=busybox --chown=7:7 /made /made
COPY . /src
RUN echo app:x:1000:1000::/tmp:/bin/sh >>/etc/passwd && rm /bin/vi \\
    # a comment
    && echo "$WORD" >/word
USER app
RUN <<END
test "$WORD" != fail || { echo it went wrong; exit 3; }
END
CMD cat /made /word; ls /src; test ! -e /bin/vi && id -u
""".replace("\n", "\r\n")
DEFINITION = """\
Bootstrap: docker
From: {{ BASE }}

%arguments
    BASE=absent:1
    STATUS=0
%files
    code /code
%post
    chown 1000:1000 /code
    sh -c "exit {{ STATUS }}"
%environment
    export GREETING=hello
%runscript
    echo $GREETING $(cat /code)
"""


@pytest.fixture(scope="module", autouse=True)
def tools(lab: Lab) -> Path:
    """The lab has no network, so what is fetched on demand is fetched from outside it."""
    root = lab.dir.parents[1] / "tools"
    extras.ensure("buildah", [root], {})
    return root


def offline_home(make: Factory) -> Cluster:
    home = make.cluster(start=False)
    mirrors = MIRROR["images.mirrors"] | {REGISTRY: f"http://{REGISTRY}"}
    home.put(
        "config.yaml", json.dumps({"images": {"mirrors": mirrors}, "runtime": {"scratch": f"/tmp/{home.home.name}"}})
    )
    return home


def stored(home: Cluster) -> dict[str, str]:
    return {image["name"]: image["path"] for image in json.loads(home.hpk("image", "list", "--json").stdout)}


def output_of(cluster: Cluster, image: str) -> list[str]:
    name = re.sub(r"\W", "-", image)
    cluster.apply(pod_manifest(name, containers=[{"name": "main", "image": image}]))
    cluster.wait_phase(name, "Succeeded")
    return cluster.logs(name).split()


def test_a_dockerfile_is_built_again_from_where_it_failed(cluster: Cluster) -> None:
    context = f"{cluster.namespace}/my app"
    files = {"Dockerfile": DOCKERFILE, "code": "", "secret": "", ".dockerignore": "secret\nDockerfile\n"}
    for name, text in files.items():
        folder = cluster.put(f"{context}/{name}", text).parent
    build = "image", "build", "-t", f"{cluster.namespace}:1", "--build-arg", "BASE=busybox:1.36", folder
    failed = cluster.hpk(*build, "--build-arg=WORD=fail", check=False)
    assert failed.returncode and "it went wrong" in failed.stderr
    assert "Dockerfile, line 15: RUN <<END\nexit status 3" in failed.stderr
    assert not any(cluster.namespace in name for name in stored(cluster))

    built = cluster.hpk(*build, "--build-arg", "WORD=a $b")
    assert re.search(r"RUN echo made.*\n.*Using cache", built.stderr)
    assert output_of(cluster, f"{cluster.namespace}:1") == ["made", "a", "$b", "code", "1000"]
    assert not cluster.run("sh", "-c", "ls -d /tmp/hpk-build.*/work ~/.local/share/containers", check=False).stdout


def test_a_definition_is_built_in_a_job_and_travels(cluster: Cluster, make: Factory) -> None:
    home = offline_home(make)
    home.put("app/code", "world")
    file = home.put("app/tool.def", DEFINITION)
    build = "image", "build", "-t", "tool:1", "--build-arg=BASE=busybox:1.36", "--job-flags=--mem=500M -c1", file.parent
    failed = home.hpk(*build, "--build-arg=STATUS=3", check=False)
    assert failed.returncode and 'tool.def, line 11: sh -c "exit {{ STATUS }}"' in failed.stderr
    assert list(stored(home)) == ["docker.io/library/busybox:1.36"]
    built = home.hpk(*build)
    job = re.findall(r"Submitted job (\d+)", built.stderr)[0]
    assert built.stdout == "docker.io/library/tool:1\n"
    eventually(lambda: re.search(rf"JobId={job} .*JobState=COMPLETED", home.lab.log("jobs.txt")))

    name = f"{cluster.namespace}/tool:1"
    home.hpk("image", "push", "tool:1", f"{REGISTRY}/{name}")
    assert output_of(cluster, name) == ["hello", "world"]
    home.hpk("image", "export", "tool:1", home.home / "tool.tar")
    apptainer = "env", f"PATH={Tools(TOOLS).runtime_bin}:/usr/bin:/bin", "apptainer", "--silent", "exec"
    assert home.run(*apptainer, f"docker-archive:{home.home}/tool.tar", "cat", "/code").stdout == "world"


@pytest.mark.slow
def test_an_interrupted_build_ends_its_steps_and_its_job(make: Factory) -> None:
    home = offline_home(make)
    folder = home.put("app/Dockerfile", "FROM busybox:1.36\nRUN sleep 31415 & sleep 31415").parent

    def sleepers(node: str) -> str:
        return home.lab.run("pgrep", "-f", "^sleep 31415", node=node, check=False).stdout

    for node, flags in (("login", ()), ("n1", ("--job-flags=--mem=500M -c1 -w n1",))):
        with home.spawn("hpk", "image", "build", "-t", "never:1", *flags, folder):
            eventually(lambda node=node: sleepers(node), timeout=180)
            home.run("kill", home.run("pgrep", "-of", f"hpk image build -t never:1 .*{folder}").stdout.strip())
            eventually(lambda node=node: not sleepers(node))
    assert list(stored(home)) == ["docker.io/library/busybox:1.36"]


@pytest.mark.slow
@pytest.mark.timeout(2400)
def test_apt_pip_and_conda_install_packages(lab: Lab, make: Factory, tools: Path) -> None:
    """Runs on this machine's own network, on a base made from Debian's packages."""
    work = lab.shared_folder(f"build-{os.getpid()}")
    make.callback(shutil.rmtree, work)
    listing = run(
        "apt-get", "indextargets", "--format", "$(RELEASE) $(REPO_URI)", "Label: Debian", "Identifier: Packages"
    )
    release, mirror = listing.split()[:2]
    run("debootstrap", "--variant=minbase", "--include=ca-certificates", release, work / "base", mirror)
    run("cp", "-rL", "--parents", *filter(os.path.exists, SITE_FILES), work / "base")
    run("chroot", work / "base", "update-ca-certificates")
    run("tar", "-C", work / "base", "--exclude=./dev/*", "-cf", work / "base.tar", ".")
    shutil.rmtree(work / "base")
    shutil.copytree(Path(__file__).with_name("builds"), work, dirs_exist_ok=True)
    run("chown", "-R", "alice:", work)
    path = f"{lab.dir}/env/bin:/usr/bin:/bin"
    source = f"{lab.dir}/checkout:{lab.dir}/packages"
    said = as_alice(work, "sh ./all.sh", PATH=path, PYTHONPATH=source, HPK_TOOLS=tools, TMPDIR=work)
    assert said.count("\nit works\n") == 4

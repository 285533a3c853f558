"""Types the commands of docs/tutorial.md on a terminal, in an empty home, and looks for the output that it shows."""

import contextlib
import http.client
import json
import re
import subprocess
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from hpk.tools import extras
from tests.harness.cluster import MIRROR
from tests.harness.factory import Factory
from tests.harness.installing import PACKAGED, as_alice
from tests.harness.lab import REGISTRY, ROOT, Lab
from tests.harness.terminal import PROMPT, Terminal, login
from tests.images import tutorial

INSTALL, REST = (ROOT / "docs/tutorial.md").read_text().split("\n## Fit hpk to your site\n")
INNER_PROMPT = r"root@\S+# "
# The made-up ends of names, and all numbers but the analysis's results.
VARYING = re.compile(
    r"(?:(?<=sweep-\d-)|(?<=interactive-))\w{5}|(?<=versions/)\w+|(?<![\d./-])<?\d[\d.ms%]*+(?!\+/-)|(?<= )-$"
)


@dataclass
class Step:
    typed: str
    shown: list[str]


def steps(page: str) -> list[Step]:
    """A `sh` block is pasted whole, in braces so that one prompt follows it."""
    found = []
    for kind, block in re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page):
        if kind == "sh":
            found.append(Step(f"{{ {block}}}", []))
            continue
        assert kind == "console" and block.startswith("$ "), block
        for part in re.split(r"(?m)^\$ ", block)[1:]:
            typed, *shown = part.splitlines()
            found.append(Step(typed, [line for line in shown if line != "..."]))
    return found


def check_output(step: Step, output: str) -> None:
    def plain(line: str) -> str:
        return " ".join(VARYING.sub("N", line).split())

    remaining = map(plain, output.splitlines())
    for line in step.shown:
        assert plain(line) in remaining, f"{step.typed} did not print {line!r} in its place:\n{output}"


def take(step: Step, terminal: Terminal, lab: Lab) -> None:
    queues = any("Resources" in line for line in step.shown)
    if queues:
        lab.sh("timeout 60 sbatch --account=physics -J rival -o /dev/null -N2 --exclusive --wrap 'sleep 600'")
    terminal.type(step.typed + "\n")
    if queues:
        terminal.until(f"Resources|{PROMPT}")
        lab.sh("timeout 60 scancel --name=rival")
    output, echo = "", ""
    for keys in re.findall(f"(?m)^{INNER_PROMPT}(.*)", "\n".join(step.shown)):
        assert not terminal.until(f"(?s){echo}.*{INNER_PROMPT}$|{PROMPT}")[1], terminal.text
        output, echo = output + terminal.text, re.escape(keys + "\n")
        terminal.type(keys + "\n")
    assert terminal.status() == 0, terminal.text
    check_output(step, output + terminal.text)


def publish(archive: Path, repository: str, tag: str, lab: Lab) -> None:
    """Puts an image into the lab's registry, which plays Docker Hub."""

    def send(method: str, url: str, body: bytes = b"", kind: str = "application/octet-stream") -> str:
        with contextlib.closing(http.client.HTTPConnection(REGISTRY)) as link:
            link.sock = lab.socket()
            link.sock.connect((lab.address(link.host), link.port))
            link.request(method, url, body, {"Content-Type": kind})
            response = link.getresponse()
            assert response.status < 300, response.read()
            return response.getheader("Location", "")

    with tarfile.open(archive) as layout:
        files = {Path(member.name).name: layout.extractfile(member).read() for member in layout if member.isfile()}
    (entry,) = json.loads(files["index.json"])["manifests"]
    manifest = files[entry["digest"].removeprefix("sha256:")]
    for blob in (json.loads(manifest)["config"], *json.loads(manifest)["layers"]):
        upload = send("POST", f"/v2/{repository}/blobs/uploads/")
        send("PUT", f"{upload}&digest={blob['digest']}", files[blob["digest"].removeprefix("sha256:")])
    send("PUT", f"/v2/{repository}/manifests/{tag}", manifest, entry["mediaType"])


@pytest.fixture
def site() -> Iterator[Lab]:
    with Factory() as make:
        lab = make.lab(rules="account")
        publish(tutorial.python.archive(), "library/python", "3.12-slim", lab)
        extras.ensure("buildah", [lab.dir.parents[1] / "tools"], {})
        (lab.dir / "site.yaml").write_text(json.dumps({"images": {"mirrors": MIRROR["images.mirrors"]}}))
        (lab.dir / "site.yaml").chmod(0o644)
        yield lab


def follow(todo: list[Step], lab: Lab, **env: str) -> None:
    with login(lab, {"HPK_SITE_CONFIG": lab.dir / "site.yaml", **env}) as terminal:
        for step in todo:
            take(step, terminal, lab)
    assert not lab.jobs()


def test_the_tutorial_after_its_install(site: Lab) -> None:
    follow(steps(REST), site, PATH="/opt/hpk/env/bin:/usr/local/bin:/usr/bin:/bin")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_tutorial(site: Lab) -> None:
    """The lab has no network, so what downloads runs outside it, in the same home."""
    source, home = site.shared_folder("source"), site.outside("/home/alice")
    subprocess.run(["cp", "-a", *PACKAGED, ".gitignore", source], cwd=ROOT, check=True)
    subprocess.run(["chown", "-R", "alice:", source], check=True)
    as_alice(source, "git init -q; git add .; git -c user.name=a -c user.email=a@example.org commit -qm a")

    def outside(command: str) -> str:
        mount, repository = f"mount --bind {home.parent} /home", f"file://{source}"
        return as_alice(home, f"cd; {command}", as_root_first=mount, HOME="/home/alice", REPOSITORY=repository)

    *downloads, export = steps(INSTALL)
    for step in downloads:
        check_output(step, outside(step.typed))
    outside(".hpk/bin/hpk tools install all")
    follow([export, *steps(REST)], site, PATH="/usr/local/bin:/usr/bin:/bin", HPK_TOOLS="")

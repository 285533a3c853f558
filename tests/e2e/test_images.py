"""Images in the lab: the command line, SIF files that Apptainer built, and conversion as a job."""

import json
import os
import re
from pathlib import Path

import pytest

from hpk.tools.paths import Tools
from tests.harness.cluster import BUSYBOX, MIRROR, Cluster, pod_manifest
from tests.harness.factory import Factory
from tests.harness.lab import Result
from tests.images import stock

TOOLS = Tools(Path("/opt/hpk/tools"))
DEFINITION = """\
Bootstrap: oci-archive
From: {archive}
%environment
    export GREETING="hello there"  # a comment
    PLACE=${{UNSET:-/data}}/'$x'
%runscript
    echo "$GREETING|$PLACE|$*"
"""


def apptainer(cluster: Cluster, *arguments: str | Path) -> Result:
    return cluster.run(TOOLS.program("apptainer"), *arguments, env={"PATH": f"{TOOLS.runtime_bin}:{os.defpath}"})


def listing(cluster: Cluster) -> dict[str, dict]:
    return {image["name"]: image for image in json.loads(cluster.hpk("image", "list", "--json").stdout)}


def offline_home(make: Factory, **images: object) -> Cluster:
    cluster = make.cluster(start=False)
    cluster.put("config.yaml", json.dumps({"images": {"mirrors": MIRROR["images.mirrors"], **images}}))
    return cluster


def test_commands_work_without_a_cluster_and_apptainer_runs_the_file(make: Factory) -> None:
    home = offline_home(make)
    home.hpk("image", "pull", f"docker://{BUSYBOX}")
    home.run("sh", "-c", f"gzip -1 <{home.lab.images}/parity_layers_1.tar | hpk image import -")
    images = listing(home)
    assert {name: image["imported"] for name, image in images.items()} == {
        "docker.io/library/busybox:1.36": False,
        "docker.io/parity/layers:1": True,
    }
    assert (
        apptainer(home, "exec", images["docker.io/parity/layers:1"]["path"], "cat", "/data/hard").stdout == "linked\n"
    )

    home.hpk("image", "remove", BUSYBOX)
    assert "busybox" not in home.hpk("image", "list").stdout
    assert "there is no image" in home.hpk("image", "remove", BUSYBOX, check=False).stderr


def test_conversion_runs_as_a_job(make: Factory) -> None:
    home = offline_home(make, convert_as_job=True, convert_flags="--partition=nowhere")
    refusal = home.hpk("image", "pull", BUSYBOX, check=False).stderr
    assert "conversion job failed" in refusal and "partition" in refusal and not listing(home)

    home = offline_home(make, convert_as_job=True, convert_flags="-p debug --time=4")
    home.run("cp", home.lab.images / "parity_layers_1.tar", "/tmp/only-on-login.tar")
    home.hpk("image", "pull", BUSYBOX)
    home.hpk("image", "import", "/tmp/only-on-login.tar")
    assert len(listing(home)) == 2
    jobs = [line for line in home.lab.log("jobs.txt").splitlines() if "Name=hpk-image-" in line]
    assert len(jobs) >= 2 and all("JobState=COMPLETED Partition=debug" in job for job in jobs)


@pytest.mark.parametrize("room", ["600k", "1280k"], ids=["for the download", "for the conversion"])
def test_a_full_disk_is_named_and_given_back(make: Factory, room: str) -> None:
    folder = Path(f"/tmp/small-{os.getpid()}-{room}")
    home = offline_home(make, folder=str(folder), compression="lz4")  # so that the image outgrows its download
    home.run("mount", "--mkdir", "-t", "tmpfs", "-o", f"size={room}", "small", folder, user="root")
    make.callback(home.run, "umount", folder, user="root")
    assert re.search("No space left|quota full", home.hpk("image", "pull", BUSYBOX, check=False).stderr)
    assert [path.name for path in home.lab.outside(folder).rglob("*") if path.is_file()] == ["format"]


def test_pods_run_sif_files_by_path_and_by_imported_name(cluster: Cluster) -> None:
    archive, folder = cluster.lab.images / "parity_entrypoint_1.tar", cluster.home / cluster.namespace
    definition = cluster.put(f"{cluster.namespace}/tool.def", DEFINITION.format(archive=archive))
    apptainer(cluster, "build", "--mksquashfs-args=-no-xattrs", folder / "tool_1.0.sif", definition)
    apptainer(cluster, "build", folder / "plain file.sif", f"oci-archive:{archive}")
    apptainer(cluster, "build", "--sandbox", folder / "sandbox", folder / "plain file.sif")
    apptainer(cluster, "build", folder / "rebuilt.sif", folder / "sandbox")  # which loses the OCI configuration
    assert cluster.hpk("image", "import", folder / "tool_1.0.sif").stdout == "docker.io/library/tool:1.0\n"

    containers = [
        {"name": "defined", "image": "tool:1.0", "imagePullPolicy": "Never", "args": ["word"]},
        {"name": "plain", "image": str(folder / "plain file.sif")},
        {"name": "rebuilt", "image": str(folder / "rebuilt.sif"), "command": ["sh", "-c", 'show "$FROM_IMAGE"']},
        {"name": "prefixed", "image": f"docker://{BUSYBOX}", "command": ["true"]},
    ]
    cluster.apply(pod_manifest("sif", containers=containers))
    cluster.apply(pod_manifest("absent", containers=[{"name": "main", "image": "/no/such.sif"}]))
    cluster.wait_phase("sif", "Succeeded")
    assert cluster.logs("sif", "-c", "defined") == "hello there|/data/$x|word\n"
    assert cluster.logs("sif", "-c", "plain") == "[image-entrypoint]\n[image-cmd]\n[two words]\n"
    assert cluster.logs("sif", "-c", "rebuilt") == "[image value]\n"
    cluster.wait_for("absent", lambda pod: "No such file" in json.dumps(pod["status"]["containerStatuses"]))


def test_statx_on_an_image_file_is_answered(cluster: Cluster) -> None:
    """libfuse 3.18, as conda-forge builds it, leaves it waiting for ever. Java asks for birth times as it starts."""
    container = {"name": "main", "image": stock.redis.load(cluster), "command": ["stat", "-c", "%w", "/usr/bin/stat"]}
    cluster.apply(pod_manifest("statx", containers=[container]))
    cluster.wait_phase("statx", "Succeeded")

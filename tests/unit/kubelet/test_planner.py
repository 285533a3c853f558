"""What is gathered for a plan, when a pod is planned again, and what a pod's folder costs."""

import asyncio
import base64
import errno
import logging
import tracemalloc

import pytest

from hpk.base.errors import HpkError
from hpk.base.threads import in_thread
from hpk.core.request.annotations import JOB_ID
from hpk.kubelet.pods import files, worker
from hpk.model.messages import ReportMessage
from hpk.model.report import ContainerReport, Report, Run
from hpk.slurm.commands import Result
from hpk.state.files import write_record
from tests.unit.backends.bench import simulated
from tests.unit.kubelet.site import Site
from tests.unit.pods import IMAGE, container, pod

ACCOUNT = "slurm-job.hpk.io/account"
MOUNTING = container(volumeMounts=[{"name": "v", "mountPath": "/v"}])
CONFIG_MAP = [{"name": "v", "configMap": {"name": "c"}}]


@pytest.fixture
def site(tmp_path, caplog):
    yield Site(tmp_path)
    assert not [record.exc_text for record in caplog.get_records("call") if record.levelno >= logging.ERROR]


def report_of(site, name, **ending):
    (job,) = site.slurm.of(name)
    run = Run(0, "image", "id", 1, 2 if ending else None)
    return Report(1 + len(ending), job.id, "n1", 1, containers=(ContainerReport("main", run),), **ending)


async def run(site, *names):
    """Their jobs start, and their agents report over the link."""
    await site.wait()
    for name in names:
        site.slurm.of(name)[0].start()
        site.links.listener(name, ReportMessage(report_of(site, name)))
    await site.wait()


def add_service(site, name):
    site.api.put("services", name, spec={"clusterIP": "10.96.0.9", "ports": [{"port": 80}]})


def content(site, name):
    return base64.b64decode(site.plan(name).volumes[0].files[0].data).decode()


@simulated
async def test_a_pod_gets_no_job_until_its_config_map_exists_and_then_follows_it(site):
    await site.restart()
    site.api.create("p", MOUNTING, volumes=CONFIG_MAP)
    await site.wait(60)
    assert not site.slurm.jobs and 'configmap "c" not found' in site.status("p")["message"]
    site.api.put("configmaps", "c", data={"k": "one"})
    await run(site, "p")
    assert content(site, "p") == "one" and "message" not in site.status("p")
    site.api.put("configmaps", "c", data={"k": "two"})
    await site.wait()
    assert content(site, "p") == "two"


@simulated
async def test_a_pod_gets_no_job_until_its_image_is_pulled(site):
    results = [HpkError("the registry is away"), IMAGE]

    async def pull(name, secrets):
        if isinstance(result := results.pop(0), Exception):
            raise result
        return result

    site.images.pull = pull
    await site.restart()
    site.api.create("p", container(imagePullPolicy="Always"))
    await site.wait(5)
    assert site.status("p")["containerStatuses"][0]["state"]["waiting"]["reason"] == "ImagePullBackOff"
    assert not site.slurm.jobs
    await site.wait(10)
    assert site.plan("p").containers[0].image == IMAGE and len(site.slurm.of("p")) == 1


@simulated
async def test_an_unsupported_pod_fails_unless_it_would_be_replaced(site):
    await site.restart()
    for name, policy in ("once", "Never"), ("always", "Always"):
        site.api.create(name, MOUNTING, volumes=[{"name": "v", "nfs": {}}], restartPolicy=policy)
    await site.wait()
    seen = {name: (site.status(name)["phase"], site.status(name)["reason"]) for name in site.api.pods}
    assert seen == {"once": ("Failed", "Unsupported"), "always": ("Pending", "Unsupported")}
    assert not site.slurm.jobs


@simulated
async def test_the_first_pod_of_a_namespace_waits_for_word_of_it(site):
    del site.api.objects["namespaces"]["ns"]
    await site.restart()
    await site.wait()
    site.api.lagging.add("namespaces")
    site.api.put("namespaces", "ns", {ACCOUNT: "physics"})
    site.api.create("p")
    await site.wait(30)
    assert not site.slurm.jobs
    site.api.catch_up()
    await site.wait(1)
    assert [job.flags["account"] for job in site.slurm.of("p")] == ["physics"]


@simulated
async def test_a_refused_pod_starts_at_once_when_its_namespace_is_mended(site):
    site.api.put("namespaces", "ns", {ACCOUNT: "typo"})
    await site.restart()
    site.api.create("p", restartPolicy="Always")
    await site.wait(200)
    assert site.status("p")["reason"] == "SlurmRefused"
    site.api.put("namespaces", "ns", {ACCOUNT: "physics"})
    await site.wait(1)
    assert [job.flags["account"] for job in site.slurm.of("p")] == ["physics"]


@simulated
async def test_new_services_rewrite_only_the_plans_of_pods_that_may_yet_start_a_container(site):
    await site.restart()
    for name in "never", "queued":
        site.api.create(name)
    site.api.create("always", restartPolicy="Always")
    site.api.create("unlinked", restartPolicy="Always", enableServiceLinks=False)
    await run(site, "never", "always", "unlinked")
    before = {name: site.plan(name) for name in site.api.pods}
    for number in range(10):
        add_service(site, f"s{number}")
        await site.wait(1)
    assert {name for name, plan in before.items() if site.plan(name) != plan} == {"queued", "always"}
    assert site.plan("always").containers[0].env["S9_SERVICE_HOST"] == "10.96.0.9"


@simulated
async def test_a_pod_that_reads_its_annotations_sees_its_job_id(site):
    item = {"path": "id", "fieldRef": {"fieldPath": f"metadata.annotations['{JOB_ID}']"}}
    await site.restart()
    site.api.create("p", MOUNTING, volumes=[{"name": "v", "downwardAPI": {"items": [item]}}])
    await site.wait()
    assert content(site, "p") == site.slurm.of("p")[0].id


@simulated
async def test_waiting_pods_share_one_copy_of_a_config_map(site):
    site.settings = {"slurm": {"max_jobs": 1}}
    site.api.put("configmaps", "c", data={"k": "x" * 1_000_000})
    await site.restart()
    site.api.create("first", MOUNTING, volumes=CONFIG_MAP)
    await site.wait()
    tracemalloc.start()
    try:
        for number in range(30):
            site.api.create(f"p{number}", MOUNTING, volumes=CONFIG_MAP)
        await site.wait()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 3_000_000 and site.status("p29")["reason"] == "JobCap"
    assert [folder.name for folder in site.folder.pods.iterdir()] == ["first"]
    site.api.put("configmaps", "c", data={"k": "newer"})
    site.api.delete("first", 0)
    await site.wait(30)
    (job,) = site.slurm.live()
    assert content(site, job.uid) == "newer"


@simulated
async def test_a_pod_that_is_deleted_while_the_kubelet_is_away_frees_its_address(site):
    await site.restart()
    site.api.create("p")
    await site.wait()
    await site.crash()
    site.api.delete("p", 0)
    await site.restart()
    await site.wait(30)
    assert site.network.released == ["p"] and not site.slurm.live() and not site.folder.pod("p").root.exists()


@simulated
async def test_folders_that_hang_delay_only_their_own_pods(site, monkeypatch):
    thawed = asyncio.Event()

    async def hanging(function, folder, *arguments, **named):
        if folder.uid.startswith("hung"):
            await thawed.wait()
        return await in_thread(function, folder, *arguments, **named)

    await site.restart()
    hung = [f"hung{number}" for number in range(20)]
    for name in hung:
        site.api.create(name)
    await site.wait(5)
    monkeypatch.setattr(worker, "in_thread", hanging)
    await site.wait(20)
    site.api.create("free")
    await run(site, "free")
    assert site.status("free")["phase"] == "Running"
    thawed.set()
    await run(site, *hung)
    assert {site.status(name)["phase"] for name in hung} == {"Running"}


@simulated
async def test_a_stale_file_handle_is_no_evidence_that_a_report_is_missing(site, monkeypatch):
    def stale(path, kind):
        raise OSError(errno.ESTALE, "Stale file handle")

    await site.restart()
    site.api.create("p")
    await run(site, "p")
    with monkeypatch.context() as patch:
        patch.setattr(files, "read_record", stale)
        write_record(site.folder.pod("p").report, report_of(site, "p", finished=True))
        site.slurm.of("p")[0].end()
        await site.wait(600)
        assert site.status("p")["phase"] == "Running"
    await site.wait()
    assert site.status("p")["phase"] == "Succeeded"


@simulated
async def test_each_transition_gives_one_log_line(site, caplog):
    caplog.set_level(logging.INFO, worker.log.name)
    await site.restart()
    site.api.create("p")
    await run(site, "p")
    site.links.listener("p", ReportMessage(report_of(site, "p", finished=True)))
    site.slurm.of("p")[0].end()
    await site.wait(30)
    site.api.delete("p", 0)
    await site.wait(30)
    assert [record.getMessage() for record in caplog.records if record.name == worker.log.name] == [
        "pod ns/p p: new -> waiting",
        "pod ns/p p: waiting -> held",
        "pod ns/p p: held -> queued (job 100)",
        "pod ns/p p: queued -> running (in job 100 on n1)",
        "pod ns/p p: running -> over",
        "pod ns/p p: over -> removed",
    ]


@pytest.mark.parametrize("first", [None, "two"])
@simulated
async def test_a_gang_starts_once_its_pod_group_is_created_or_mended(site, first):
    await site.restart()
    if first:
        site.api.put("podgroups", "g", spec={"minMember": first})
    for name in "ab":
        about = {"name": name, "uid": name, "labels": {"scheduling.x-k8s.io/pod-group": "g"}}
        site.api._store(pod(metadata=about, restartPolicy="Always"))
    await site.wait(100)
    assert not site.slurm.jobs and "PodGroup g" in site.status("a")["message"]
    site.api.put("podgroups", "g", spec={"minMember": 2})
    await site.wait(130)
    assert [job.flags["ntasks"] for job in site.slurm.live()] == ["2"]


@simulated
async def test_the_ephemeral_claim_of_an_earlier_pod_is_not_remembered(site):
    def put_claim(owner):
        site.api.put("persistentvolumeclaims", "p-v", spec={"volumeName": owner}, status={"phase": "Bound"})
        site.api.objects["persistentvolumeclaims"]["p-v"]["metadata"]["ownerReferences"] = [{"uid": owner}]
        site.api.put("persistentvolumes", owner, spec={"hostPath": {"path": f"/{owner}"}})

    await site.restart()
    put_claim("earlier")
    site.api.create("p", MOUNTING, volumes=[{"name": "v", "ephemeral": {}}])
    await site.wait(60)
    assert not site.slurm.jobs and "was not created for this pod" in site.status("p")["message"]
    put_claim("p")
    await site.wait(30)
    assert site.plan("p").volumes[0].path == "/p"


@simulated
async def test_a_pod_that_names_the_node_needs_no_partitions_for_the_nodes_own_labels(site):
    site.slurm._sinfo = lambda *_: Result(0, "")  # as with PrivateData=partitions
    site.api.put("nodes", "hpk-kubelet", spec={})
    site.api.objects["nodes"]["hpk-kubelet"]["metadata"]["labels"] = {"kubernetes.io/os": "linux"}
    await site.restart()
    for name, selector in {"any": {"kubernetes.io/os": "linux"}, "one": {"kubernetes.io/hostname": "n1"}}.items():
        site.api._store(pod(metadata={"name": name, "uid": name}, nodeSelector=selector) | {"status": {}})
    await site.wait(30)
    assert [job.uid for job in site.slurm.live()] == ["any"] and "waiting for Slurm" in site.status("one")["message"]

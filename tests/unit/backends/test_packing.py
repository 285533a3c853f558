"""Which pods are packed, and the pools that they get on the fake Slurm."""

import itertools
import math
import time
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hpk.config.settings import Settings
from hpk.core.request import sizes
from hpk.core.request.affinity import Hosts
from hpk.core.request.job import NodeFacts, Predecessor, job_request
from hpk.core.request.pool_sizes import MOST_CPUS, deal, queued_pool, sized_flags
from hpk.slurm.commands import Result
from hpk.slurm.site import read_site
from tests.unit.backends.bench import Bench, simulated, start_pool
from tests.unit.pods import container, pod
from tests.unit.slurm.fake import FakeJob, FakeSlurm

NODES = "main*|4:00:00|32|16000|gpu:test:2|n[1-2]\n"
EXCLUSIVE = "PartitionName=main OverSubscribe=EXCLUSIVE"
SHARED, WHOLE = read_site(NODES), read_site(NODES, EXCLUSIVE)
FLAGS, POOL = "slurm-job.hpk.io/flags", "slurm-job.hpk.io/pool"


def request(cpu="50m", owner="ReplicaSet", site=SHARED, own=None, namespace=None, settings=None, hosts=None, **spec):
    about = {"annotations": own or {}, "ownerReferences": [{"kind": owner, "uid": "o", "controller": bool(owner)}]}
    sized = container(resources={"requests": {"cpu": cpu} if cpu else {}, "limits": spec.pop("limits", {})})
    settings, facts = Settings.model_validate(settings or {}), NodeFacts(hosts=hosts or Hosts())
    return job_request(pod(sized, metadata=about, **spec), namespace or {}, settings, site, facts)


@pytest.mark.parametrize(
    ("fields", "on_shared", "on_whole"),
    [
        ({}, True, True),
        ({"owner": "StatefulSet", "cpu": "999m"}, True, True),
        ({"owner": "DaemonSet", "cpu": ""}, True, True),
        ({"namespace": {FLAGS: "--account=physics"}}, True, True),
        ({"cpu": "1"}, False, True),
        ({"owner": "Job"}, False, True),
        ({"owner": ""}, False, True),
        ({"limits": {"nvidia.com/gpu": 1}}, False, True),
        ({"own": {FLAGS: "--qos=high"}}, False, True),
        ({"namespace": {FLAGS: "-c4"}}, False, True),
        ({"hostNetwork": True}, True, False),
        ({"cpu": "32"}, False, False),
        ({"own": {POOL: "none"}}, False, False),
        ({"own": {FLAGS: "--ntasks=2"}}, False, False),
        ({"own": {FLAGS: "--exclusive"}}, False, False),
        ({"own": {FLAGS: "--mem=0"}}, False, False),
        ({"namespace": {FLAGS: "--licenses=matlab"}}, False, False),
        ({"namespace": {FLAGS: "--gres=lscratch:10"}}, False, False),
        ({"settings": {"pools": {"pack": " Off"}}}, False, False),
    ],
)
def test_which_pods_are_packed(fields, on_shared, on_whole):
    assert [bool(request(site=site, **fields).group) for site in (SHARED, WHOLE)] == [on_shared, on_whole]


def test_flags_part_groups_but_sizes_and_pod_affinity_do_not():
    group = request().group
    assert (
        request("700m", limits={"memory": "3Gi"}).group == request(hosts=Hosts(avoid=frozenset(["n1"]))).group == group
    )
    assert request(namespace={FLAGS: "-A other"}).group != group
    assert request(nodeSelector={"kubernetes.io/hostname": "n2"}).group != group


@given(st.lists(st.tuples(st.integers(1, 999), st.integers(1, 12000), st.integers(1, 30)), max_size=6), st.booleans())
def test_each_pool_that_is_asked_for_holds_the_pods_that_were_dealt_to_it(workloads, whole):
    pools, site, slurm = [], WHOLE if whole else SHARED, Settings().slurm
    for millicores, megabytes, count in workloads:
        deal(pools, request(f"{millicores}m", site=site, limits={"memory": f"{megabytes}Mi"}), count, site, slurm)
    assert sum(count for pool in pools for _, count in pool.pods) == sum(count for *_, count in workloads)
    for pool in pools:
        flags = sized_flags(pool, site, slurm)
        assert queued_pool(flags, site, slurm).room.holds(pool.booked)
        assert sizes.count(flags, "cpus-per-task") == (1 if whole else math.ceil(pool.booked.millicores / 1000))
        assert sizes.count(flags, "cpus-per-task") <= MOST_CPUS


@pytest.mark.parametrize(
    ("rules", "form", "memory"),
    [("", "mem", "3456M"), ("MaxMemPerCPU=2000", "mem", "2000M"), ("DefMemPerCPU=1000", "none", "1000M")],
)
def test_spare_memory_costs_no_further_cpu(rules, form, memory):
    site, pools = read_site(NODES, f"PartitionName=main {rules}"), []
    slurm = Settings.model_validate({"slurm": {"memory_form": form}}).slurm
    deal(pools, request(site=site), 1, site, slurm)
    assert sized_flags(pools[0], site, slurm)["mem"] == memory


def test_a_whole_node_is_one_that_can_hold_the_pod():
    site, pools = read_site(f"{NODES}main*|4:00:00|32|64000|(null)|big1\n", EXCLUSIVE), []
    deal(pools, request(site=site, limits={"memory": "20Gi"}), 3, site, Settings().slurm)
    assert [(pool.flags["exclude"], pool.flags["mem"]) for pool in pools] == [("n[1-2]", "0")]


class SizedSlurm(FakeSlurm):
    """Its allocations have the size and the time that were asked for."""

    partitions = ""
    used = 0  # minutes that each job has behind it

    def _squeue(self, flags, words):
        lines = super()._squeue(flags, words).out.splitlines(keepends=True)
        left = (f"{int(self.jobs[line.partition('|')[0]].flags['time']) - self.used}:00" for line in lines)
        return Result(0, "".join(line.replace("UNLIMITED", each) for line, each in zip(lines, left, strict=True)))

    def _scontrol(self, flags, words):
        if words[1] != "job":
            return Result(0, self.partitions if words[1] == "partition" else "")
        job = self.jobs[words[2]]
        share = sizes.share_of(job.flags, 1, 1)
        cpus, memory = (32, 16000) if self.partitions else (share.cpus, share.memory >> 20)
        times = f"RunTime={self.used} TimeLimit={job.flags['time']}"
        return Result(0, f"JobId={job.id} \n   {times}\n     Nodes={job.node} CPU_IDs=0-{cpus - 1} Mem={memory}\n")


class Packed(Bench):
    def __init__(self, root):
        super().__init__(root)
        self.slurm, self._numbers = SizedSlurm(), itertools.count()

    def add(self, count, asked):
        uids = [f"p{next(self._numbers)}" for _ in range(count)]
        for uid in uids:
            self.folder.pod(uid).root.mkdir()
            self._requests[uid] = asked, False
            self.backend.ensure(uid, asked, persist=False)
        return uids

    def pools(self) -> list[FakeJob]:
        return [job for job in self.slurm.live() if job.uid.startswith("pool.")]

    def own_jobs(self) -> list[str]:
        return [job.uid for job in self.slurm.live() if job not in self.pools()]

    def job_of(self, uid):
        return self.slurm.of(self.backend._ledger.entries[uid].record.pool)[0]

    async def let_pools_start(self):
        await self.wait(3)
        for job in self.pools():
            if job.state == "PENDING":
                job.start()
                job.claim()
        await self.wait(5)


@pytest.fixture
def packed(tmp_path, sruns):
    return Packed(tmp_path)


@simulated
async def test_a_group_gets_one_pool_grows_by_another_and_ends_them(packed, sruns):
    await packed.start()
    first = packed.add(12, request())
    await packed.wait(3)
    assert packed.seen("p0") == ("held", "SlurmPending")
    await packed.start()  # A kubelet that starts anew keeps the pool's place in the queue.
    await packed.let_pools_start()
    assert [(job.flags["cpus-per-task"], job.flags["mem"]) for job in packed.slurm.jobs.values()] == [("1", "6912M")]
    later = packed.add(1, request()) + packed.add(1, request(namespace={FLAGS: "-A other"}))
    await packed.let_pools_start()
    assert set(sruns) == {*first, *later} and [job.flags.get("account") for job in packed.pools()] == [
        None,
        None,
        "other",
    ]
    for uid in later:
        sruns[uid].exit(0)
    await packed.wait(30)
    assert len(packed.slurm.live()) == 1


@simulated
async def test_a_queued_pool_is_withdrawn_when_its_pods_are_gone(packed):
    await packed.start()
    uids = packed.add(20, request())
    await packed.wait(100)
    assert len(packed.pools()) == 2
    for uid in uids[1:]:
        packed.backend.cancel(uid)
    await packed.wait(30)
    assert len(packed.pools()) == 1
    packed.backend.cancel(uids[0])
    await packed.wait(30)
    assert not packed.slurm.live() and len(packed.slurm.jobs) == 2


@pytest.mark.parametrize("fault", ["dies", "too small", "refused"])
@simulated
async def test_pods_get_jobs_of_their_own_when_their_pool_fails(packed, fault):
    await packed.start()
    if fault == "refused":
        accept = packed.slurm._sbatch
        packed.slurm._sbatch = lambda flags, words: accept(
            flags | {"account": "typo"} if "pool." in words[0] else flags, words
        )
    uids = packed.add(2, request())
    await packed.wait(3)
    for job in packed.pools():
        job.flags["mem"] = "100M"
        job.end("FAILED") if fault == "dies" else job.start()
    await packed.wait(90)
    assert packed.own_jobs() == uids and not packed.pools()


@simulated
async def test_nothing_is_packed_under_a_template_with_flags(packed, tmp_path):
    (tmp_path / "site.sh").write_text("#!/bin/bash\n#SBATCH --account=physics\n")
    await packed.start(runtime={"template": tmp_path / "site.sh"})
    uids = packed.add(2, request())
    await packed.wait(3)
    assert packed.own_jobs() == uids and not packed.pools()


@simulated
async def test_a_pool_of_the_users_comes_first(packed, sruns):
    await packed.start()
    await start_pool(packed, "-c1 --mem=4G")
    packed.add(3, request("500m"))
    await packed.wait(20)
    assert len(sruns) == 2 and packed.seen("p2") == ("held", "PoolFull") and len(packed.pools()) == 1
    await packed.wait(15)
    await packed.let_pools_start()
    assert len(sruns) == 3 and len(packed.pools()) == 2


@simulated
async def test_whole_nodes_are_filled_one_after_the_other(packed, sruns):
    packed.slurm.partitions = EXCLUSIVE
    await packed.start()
    packed.add(8, request("1", "", WHOLE))
    await packed.let_pools_start()
    assert len(sruns) == 8 and [job.flags["mem"] for job in packed.slurm.live()] == ["0"]
    packed.add(14, request("4", "Job", WHOLE))
    await packed.let_pools_start()
    assert len(sruns) == 22 and len(packed.slurm.jobs) == 2


@pytest.mark.parametrize(
    ("used", "fields", "enters"),
    [
        (100, {}, True),
        (130, {}, False),
        (237, {}, False),
        (130, {"activeDeadlineSeconds": 3600}, True),
        (100, {"activeDeadlineSeconds": 10000}, False),
    ],
)
@pytest.mark.parametrize("whole", [False, True])
@simulated
async def test_no_pod_enters_a_pool_that_would_end_too_soon(packed, sruns, used, fields, enters, whole):
    packed.slurm.partitions = EXCLUSIVE if whole else ""
    await packed.start()
    if whole:
        packed.add(1, request("1", "Job", WHOLE))
        await packed.let_pools_start()
    else:
        await start_pool(packed, "-c1 --mem=4G")
    packed.slurm.used = used
    await packed.wait(120)
    (uid,) = packed.add(1, request("1", "Job", WHOLE if whole else SHARED, **fields))
    await packed.wait(3)
    assert (uid in sruns) == enters and len(packed.slurm.jobs) == (1 if enters else 2)


@simulated
async def test_pods_that_need_the_longest_time_share_a_new_node(packed, sruns):
    packed.slurm.partitions = EXCLUSIVE
    await packed.start()
    packed.add(2, request("1", "Job", WHOLE, activeDeadlineSeconds=86400))
    await packed.let_pools_start()
    assert len(sruns) == 2 and len(packed.slurm.jobs) == 1


@simulated
async def test_successors_share_a_new_pool_though_another_ends_a_little_later(packed, sruns):
    await packed.start()
    packed.add(10, request())
    await packed.let_pools_start()
    packed.add(1, request())
    await packed.let_pools_start()
    old, other = packed.pools()
    other.flags["time"], packed.slurm.used = "241", 230
    await packed.wait(120)
    following = replace(request(), after=Predecessor(old.id, time.time() + 600))
    uids = packed.add(1, following)
    await packed.let_pools_start()
    packed.pools()[2].flags["time"] = "470"
    await packed.wait(120)
    uids += packed.add(9, following)
    await packed.wait(3)
    assert len(packed.pools()) == 3 and all(packed.job_of(uid) is packed.pools()[2] for uid in uids)

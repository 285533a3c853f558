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
from hpk.kubelet.server.busy import BusyPools, Load, advice
from hpk.model.cause import Cause
from hpk.model.job import Start
from hpk.slurm.commands import Result
from hpk.slurm.site import read_site
from tests.unit.backends.bench import Bench, simulated, start_pool
from tests.unit.pods import container, pod
from tests.unit.slurm.fake import FakeJob, FakeSlurm

NODES = "main*|4:00:00|32|16000|gpu:test:2|n[1-2]\n"
EXCLUSIVE = "PartitionName=main OverSubscribe=EXCLUSIVE"
SHARED, WHOLE = read_site(NODES), read_site(NODES, EXCLUSIVE)
FLAGS, POOL = "slurm-job.hpk.io/flags", "slurm-job.hpk.io/pool"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"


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
    _old: frozenset[str] = frozenset()
    _minutes = 0

    def age(self, minutes):
        """The jobs that exist now have that much behind them."""
        self._old, self._minutes = frozenset(self.jobs), minutes

    def _used(self, job_id):
        return self._minutes if job_id in self._old else 0

    def _squeue(self, flags, words):
        lines = super()._squeue(flags, words).out.splitlines(keepends=True)
        left = (f"{int(job.flags['time']) - self._used(job.id)}:00" for job in self.jobs.values())
        return Result(0, "".join(line.replace("UNLIMITED", each) for line, each in zip(lines, left, strict=True)))

    def _scontrol(self, flags, words):
        if words[1] != "job":
            return Result(0, self.partitions if words[1] == "partition" else "")
        job = self.jobs[words[2]]
        share = sizes.share_of(job.flags, 1, 1)
        cpus, memory = (32, 16000) if self.partitions else (share.cpus, share.memory >> 20)
        times = f"RunTime={self._used(job.id)} TimeLimit={job.flags['time']}"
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
def bench(tmp_path):
    return Packed(tmp_path)


@simulated
async def test_a_group_gets_one_pool_grows_by_another_and_ends_them(bench, sruns):
    await bench.start()
    first = bench.add(12, request())
    await bench.wait(3)
    assert bench.seen("p0") == ("held", "SlurmPending")
    await bench.start()  # A kubelet that starts anew keeps the pool's place in the queue.
    await bench.let_pools_start()
    assert [(job.flags["cpus-per-task"], job.flags["mem"]) for job in bench.slurm.jobs.values()] == [("1", "6912M")]
    later = bench.add(1, request()) + bench.add(1, request(namespace={FLAGS: "-A other"}))
    await bench.let_pools_start()
    assert set(sruns) == {*first, *later} and [job.flags.get("account") for job in bench.pools()] == [
        None,
        None,
        "other",
    ]
    for uid in later:
        sruns[uid].exit(0)
    await bench.wait(30)
    assert len(bench.slurm.live()) == 1


@simulated
async def test_a_queued_pool_is_withdrawn_when_its_pods_are_gone(bench):
    await bench.start()
    uids = bench.add(20, request())
    await bench.wait(100)
    assert len(bench.pools()) == 2
    for uid in uids[1:]:
        bench.backend.cancel(uid)
    await bench.wait(30)
    assert len(bench.pools()) == 1
    bench.backend.cancel(uids[0])
    await bench.wait(30)
    assert not bench.slurm.live() and len(bench.slurm.jobs) == 2


@pytest.mark.parametrize("fault", ["dies", "too small", "refused"])
@simulated
async def test_pods_get_jobs_of_their_own_when_their_pool_fails(bench, fault):
    await bench.start()
    if fault == "refused":
        accept = bench.slurm._sbatch
        bench.slurm._sbatch = lambda flags, words: accept(
            flags | {"account": "typo"} if "pool." in words[0] else flags, words
        )
    uids = bench.add(2, request())
    await bench.wait(3)
    for job in bench.pools():
        job.flags["mem"] = "100M"
        job.end("FAILED") if fault == "dies" else job.start()
    await bench.wait(90)
    assert bench.own_jobs() == uids and not bench.pools()


@simulated
async def test_packed_pods_back_off_and_get_no_pool_for_those_that_wait(bench, sruns):
    await bench.start()
    died = Start("o", "ReplicaSet ns/web", "", Cause("AgentLost", "no room"))
    bench.backend.note_start(died)
    uids = bench.add(3, request())
    await bench.wait(9)
    assert not bench.slurm.jobs and {bench.seen(uid) for uid in uids} == {("held", "JobBackOff")}
    await bench.wait(2)
    await bench.let_pools_start()
    assert set(sruns) == {uids[0]}
    bench.backend.note_start(replace(died, failure=None))
    await bench.wait(2)
    assert set(sruns) == set(uids) and len(bench.slurm.jobs) == 1


@simulated
async def test_nothing_is_packed_under_a_template_with_flags(bench, tmp_path):
    (tmp_path / "site.sh").write_text("#!/bin/bash\n#SBATCH --account=physics\n")
    await bench.start(runtime={"template": tmp_path / "site.sh"})
    uids = bench.add(2, request())
    await bench.wait(3)
    assert bench.own_jobs() == uids and not bench.pools()


@simulated
async def test_a_pool_of_the_users_comes_first(bench, sruns):
    await bench.start()
    await start_pool(bench, "-c1 --mem=4G")
    bench.add(3, request("500m"))
    await bench.wait(20)
    assert len(sruns) == 2 and bench.seen("p2") == ("held", "PoolFull") and len(bench.pools()) == 1
    await bench.wait(15)
    await bench.let_pools_start()
    assert len(sruns) == 3 and len(bench.pools()) == 2


@simulated
async def test_whole_nodes_are_filled_one_after_the_other(bench, sruns):
    bench.slurm.partitions = EXCLUSIVE
    await bench.start()
    bench.add(8, request("1", "", WHOLE))
    await bench.let_pools_start()
    assert len(sruns) == 8 and [job.flags["mem"] for job in bench.slurm.live()] == ["0"]
    bench.add(14, request("4", "Job", WHOLE))
    await bench.let_pools_start()
    assert len(sruns) == 22 and len(bench.slurm.jobs) == 2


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
async def test_no_pod_enters_a_pool_that_would_end_too_soon(bench, sruns, used, fields, enters, whole):
    bench.slurm.partitions = EXCLUSIVE if whole else ""
    await bench.start()
    if whole:
        bench.add(1, request("1", "Job", WHOLE))
        await bench.let_pools_start()
    else:
        await start_pool(bench, "-c1 --mem=4G")
    bench.slurm.age(used)
    await bench.wait(120)
    (uid,) = bench.add(1, request("1", "Job", WHOLE if whole else SHARED, **fields))
    await bench.wait(3)
    assert (uid in sruns) == enters and len(bench.slurm.jobs) == (1 if enters else 2)


@simulated
async def test_pods_that_need_the_longest_time_share_a_new_node(bench, sruns):
    bench.slurm.partitions = EXCLUSIVE
    await bench.start()
    bench.add(2, request("1", "Job", WHOLE, activeDeadlineSeconds=86400))
    await bench.let_pools_start()
    assert len(sruns) == 2 and len(bench.slurm.jobs) == 1


@simulated
async def test_successors_share_a_new_pool_though_another_ends_a_little_later(bench, sruns):
    await bench.start()
    bench.add(10, request())
    await bench.let_pools_start()
    bench.add(1, request())
    await bench.let_pools_start()
    old, other = bench.pools()
    other.flags["time"] = "241"
    bench.slurm.age(230)
    await bench.wait(120)
    following = replace(request(), after=Predecessor(old.id, time.time() + 600))
    uids = bench.add(1, following)
    await bench.let_pools_start()
    uids += bench.add(9, following)
    await bench.wait(3)
    assert len(bench.pools()) == 3 and all(bench.job_of(uid) is bench.pools()[2] for uid in uids)


@pytest.mark.parametrize(
    ("fields", "left", "moved"),
    [
        ({}, ["p0", "p20"], ["p0"]),  # It fits the other pool.
        ({}, ["p0"], ["p0"]),  # It fits a smaller one.
        ({}, ["p20"], []),
        ({}, [f"p{number}" for number in range(1, 21)], ["p20"]),
        ({}, [f"p{number}" for number in range(21)], []),
        ({"own": {"slurm-job.hpk.io/continue": "false"}}, ["p0"], []),
        ({"affinity": {"podAffinity": {REQUIRED: [{"topologyKey": "kubernetes.io/hostname"}]}}}, ["p0"], []),
    ],
)
@simulated
async def test_the_pods_of_a_pool_that_stays_mostly_empty_are_asked_to_move(bench, sruns, fields, left, moved):
    await bench.start(pools={"idle": 100})
    for count in (20, 1):
        bench.add(count, request("100m", limits={"memory": "64Mi"}, **fields))
        await bench.let_pools_start()
    for uid, srun in list(sruns.items()):
        bench.folder.pod(uid).lock.write_text(f"{bench.job_of(uid).id}.{uid[1:]}")
        srun.exit(0) if uid not in left else None
    await bench.wait(90)
    assert not any(bench.job(uid).move for uid in left)
    await bench.wait(40)
    assert [uid for uid in left if bench.job(uid).move] == moved


def test_a_pool_that_stays_busy_is_put_down_to_the_pod_furthest_beyond_its_request():
    def loads(*pairs):
        return [Load(pod(metadata={"name": f"p{n}"}), *pair, "pack1", 1) for n, pair in enumerate(pairs)]

    pools, busy = BusyPools(), loads((0.5, 0.6), (0.4, 0.01))
    assert [pools.culprits(each) for each in (busy, busy, loads((0.3, 0.01)), busy, busy)] == 5 * [[]]
    (culprit,) = pools.culprits(busy)
    assert "Pod ns/p1 uses 0.4 of its 1, and is booked 10m" in advice(culprit)
    assert not pools.culprits(loads((0.5, 0.5), (0.45, 0.5)))  # Each uses what it has asked for.


@simulated
async def test_a_short_automatic_pool_takes_only_pods_that_can_finish_or_that_name_it(bench, sruns):
    await bench.start(pools={"auto": True, "auto_flags": "-c1 --mem=4G --time=4"})
    bench.ensure("early")  # Its own job would get 10 minutes.
    await bench.wait(5)
    assert [job.uid for job in bench.slurm.live()] == ["early"]
    bench.ensure("brief", deadline=30)
    await bench.wait(5)
    _, pool = bench.slurm.live()
    pool.start()
    pool.claim()
    await bench.wait(5)
    bench.ensure("late")
    bench.ensure("named", annotations={"pool": "auto1"})
    await bench.wait(5)
    assert set(sruns) == {"brief", "named"}
    assert [job.uid for job in bench.slurm.live()] == ["early", pool.uid, "late"]


@simulated
async def test_a_pod_that_states_a_short_time_does_not_get_what_is_left_of_it(bench, sruns):
    bench.slurm.partitions = EXCLUSIVE
    await bench.start()
    brief = request("1", "Job", WHOLE, own={FLAGS: "--time=2"})
    bench.add(2, brief)
    await bench.let_pools_start()
    await bench.wait(20)
    bench.add(1, brief)
    await bench.wait(3)
    assert len(sruns) == 2 and [job.flags["time"] for job in bench.pools()] == ["2", "2"]


@pytest.mark.parametrize(
    "answer",
    [
        "srun: error: Unable to create step for job 100: Step limit reached for this job",
        "srun is not allowed at this site",
    ],
)
@simulated
async def test_pods_run_where_no_steps_can_be_had(bench, sruns, answer):
    await bench.start()
    uids = bench.add(2, request())
    await bench.let_pools_start()
    for _ in range(90):
        while sruns:
            uid, srun = sruns.popitem()
            bench.folder.pod(uid).output.write_text(f"{answer}\n")
            srun.exit(1)
        await bench.wait(1)
    assert sorted(bench.own_jobs()) == uids and not bench.pools()

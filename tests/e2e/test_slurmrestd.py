"""A login node on which Slurm's commands fail, and Debian's slurmrestd with JWT. The tests share one cluster."""

import json
from collections.abc import Iterator

import pytest

from tests.harness.cluster import Cluster, pod_manifest, set_flags
from tests.harness.factory import Factory
from tests.harness.lab import Lab
from tests.harness.waiting import eventually

FLAGS = "slurm-job.hpk.io/flags"
URL = "http://login:6820"
# slurmrestd refuses to run as root. The commands stay in /run/slurm, which is on no PATH, for the test's own use.
START = """
plugins=slurmctld # without those that need slurmdbd
[[ $(sinfo --version) != *' 22.'* ]] || plugins=v0.0.38
scontrol shutdown slurmctld
while ps -C slurmctld -o stat= | grep -qv Z; do sleep 0.1; done
head -c 32 /dev/urandom | install -m 600 /dev/stdin /etc/slurm/jwt.key
cat >>/etc/slurm/slurm.conf <<END
AuthAltTypes=auth/jwt
AuthAltParameters=jwt_key=/etc/slurm/jwt.key
DebugFlags=NO_CONF_HASH
END
slurmctld
export SLURM_JWT=daemon SLURMRESTD_SECURITY=disable_unshare_sysv,disable_unshare_files
setsid setpriv --reuid bob --regid bob --clear-groups slurmrestd -a rest_auth/jwt -s $plugins login:6820 \\
    </dev/null &>/tmp/slurmrestd.log &
until (: </dev/tcp/login/6820) 2>/dev/null; do
    kill -0 $! || { cat /tmp/slurmrestd.log; exit 1; }
    sleep 0.1
done
mkdir /run/slurm
for name in sbatch squeue scancel sinfo scontrol sacct srun; do
    cp /usr/bin/$name /run/slurm
    mount --bind /dev/null /usr/bin/$name
done
"""
EVERY_FLAG = """
import asyncio
from hpk.commands.home import Home
from hpk.model.flags import parse_flags
from hpk.slurm.open import open_client

async def main():
    slurm = open_client(Home.find().settings().slurm)
    for flags in (
        "-A a -p main -q normal -w n1 -x n2 --exclusive -N1 -n2 -c2 --mem=1G --tmp=0 --gres=gpu:test:1 -D /tmp",
        "-s --ntasks-per-node=2 --ntasks-per-core=1 --mincpus=2 --threads-per-core=1 --mem-per-cpu=100 --gpus=1",
        "--sockets-per-node=1 --ntasks-per-socket=1 --gpus-per-socket=1 --core-spec=1 --wckey=k --mcs-label=",
        "--gpus-per-node=1 --cpus-per-gpu=2 --mem-per-gpu=1G --time=5 --time-min=1 --nice=5",
        "-n2 --gpus-per-task=1 --begin=now+60 --deadline=now+9hours -d singleton --mail-user=a --mail-type=NONE",
    ):
        if (reply := await slurm.dry_run(parse_flags(flags))).kind != "accepted":
            print(flags, reply)
    for flag in ("--reservation=x", "--constraint=x", "--prefer=x", "--licenses=x"):
        if (reply := await slurm.dry_run(parse_flags(flag))).kind != "refused" or "pars" in reply.text:
            print(flag, reply)

asyncio.run(main())
"""


def slurm(lab: Lab, program: str, *arguments: str) -> str:
    return lab.out("timeout", 60, f"/run/slurm/{program}", *arguments)


@pytest.fixture(scope="module")
def site() -> Iterator[Cluster]:
    with Factory() as make:
        lab = make.lab(nodes=2)
        lab.sh(START, user="root")
        settings = {"slurm.rest_url": URL, "slurm.rest_token_command": "/run/slurm/scontrol token lifespan=24"}
        yield make.cluster(settings | {"slurm.time": "9h"}, lab=lab)


def test_a_pod_gets_what_it_asks_for(site: Cluster):
    pod = pod_manifest("sized", "echo $CUDA_VISIBLE_DEVICES; sleep 3600", {FLAGS: "--nodelist=n2"})
    pod["spec"]["containers"][0]["resources"] = {"limits": {"cpu": 2, "memory": "300Mi", "nvidia.com/gpu": 1}}
    site.apply(pod)
    site.wait_ready("sized")
    job = site.job_id("sized")
    assert slurm(site.lab, "squeue", "-h", "-j", job, "-o", "%u %C %l %N") == "alice 2 4:00:00 n2"
    assert 300 <= int(slurm(site.lab, "squeue", "-h", "-j", job, "-o", "%m").removesuffix("M")) < 500
    assert eventually(lambda: site.logs("sized")) == "0\n"
    site.kubectl("delete", "pod", "sized")
    eventually(lambda: job not in slurm(site.lab, "squeue", "-h", "-o", "%i").split(), what="the job to end")


def test_a_waiting_job_is_followed_and_cancelled(site: Cluster):
    site.apply(pod_manifest("later", "true", {FLAGS: "--begin=now+3600"}))
    job = site.job_id("later")
    site.wait_for("later", lambda pod: "BeginTime" in json.dumps(pod["status"]))
    site.kubectl("delete", "pod", "later")
    eventually(lambda: job not in slurm(site.lab, "squeue", "-h", "-o", "%i").split(), what="the job to end")


def test_slurmrestd_takes_every_flag_that_hpk_sends(site: Cluster):
    assert site.python(EVERY_FLAG, timeout=120).stdout == ""


def test_refusals_name_their_cause(site: Cluster):
    site.apply(
        pod_manifest("switch", "true", {FLAGS: "--switches=1"}), pod_manifest("licence", "true", {FLAGS: "-L x"})
    )
    assert "--switches cannot be sent through slurmrestd" in site.wait_phase("switch", "Failed")["status"]["message"]
    assert "Invalid license" in site.wait_phase("licence", "Failed")["status"]["message"]


def test_pods_run_after_the_first_token_has_expired(site: Cluster):
    old = site.put("old-token", slurm(site.lab, "scontrol", "token", "lifespan=1"))
    other = Cluster(site.lab)
    settings = set_flags({"slurm.rest_url": URL, "slurm.rest_token_file": str(old)})
    site.lab.run("sleep", 24)  # By then the cluster's last token has expired too.
    assert f"the token from slurm.rest_token_file ({old}) expired" in other.hpk("up", *settings, check=False).stderr
    site.apply(pod_manifest("late", "true"))
    site.wait_phase("late", "Succeeded")
    assert not site.run("grep", "-rl", "eyJhbGciOiJIUzI1Ni", site.state / "logs", check=False).stdout


def test_a_token_that_slurm_does_not_take_stops_hpk_up(site: Cluster):
    spoilt = site.put("spoilt-token", slurm(site.lab, "scontrol", "token")[:-4] + "AAAA")
    result = Cluster(site.lab).up({"slurm.rest_url": URL, "slurm.rest_token_file": str(spoilt)}, check=False)
    assert result.returncode == 1 and "token" in result.stderr and "eyJ" not in result.stderr


def test_a_pool_is_refused(site: Cluster):
    assert "need srun" in site.hpk("pool", "start", check=False).stderr


@pytest.mark.slow
def test_a_pod_with_ranks_runs(site: Cluster):
    site.apply(pod_manifest("ranks", "echo rank $SLURM_PROCID", {FLAGS: "--nodes=2 --ntasks=2"}))
    site.wait_phase("ranks", "Succeeded")
    assert sorted(site.logs("ranks").splitlines()) == ["rank 0", "rank 1"]


def test_doctor_passes(site: Cluster):
    assert "slurmrestd" in site.hpk("doctor", timeout=300).stdout


@pytest.mark.slow
def test_a_pod_is_warned_of_its_time_limit(site: Cluster):
    script = "trap 'echo got TERM; exit 0' TERM; sleep 3600 & wait"
    site.apply(pod_manifest("timed", script, {FLAGS: "--time=1"}, terminationGracePeriodSeconds=10))
    status = site.wait_phase("timed", "Failed", 200)["status"]
    assert status["reason"] == "TimeLimit" and site.logs("timed") == "got TERM\n"
